"""TOML files to models, data and settings."""
