"""Population (mixed-effects) fits, and what starts from one."""
