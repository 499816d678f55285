"""Running a function or an estimator, written for one subject, over many."""
