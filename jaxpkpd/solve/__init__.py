"""The event loop for one subject, and the ways to advance between its events."""
