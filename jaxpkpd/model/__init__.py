"""Models: the base class, parameters, equations in text, and the standard models."""
