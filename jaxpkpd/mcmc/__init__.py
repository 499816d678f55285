"""Markov chains and their diagnostics. They know densities, not drugs."""
