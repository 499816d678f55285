"""Tables to checked, padded arrays."""
