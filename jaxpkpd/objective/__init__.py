"""Bounds and transforms, priors and observation models; the value, gradient and Fisher matrix."""
