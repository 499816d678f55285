"""Estimating an unknown input to a model: nonlinear deconvolution."""
