"""Posteriors of all subjects at once: `sample`, and the machinery that other analyses sample with."""
