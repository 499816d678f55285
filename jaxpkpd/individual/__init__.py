"""Simulation, and likelihood fits per subject or pooled."""
