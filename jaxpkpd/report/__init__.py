"""Tables and result files from arrays."""
