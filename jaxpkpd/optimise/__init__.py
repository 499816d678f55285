"""Optimisers and standard errors. They know objectives, not drugs."""
