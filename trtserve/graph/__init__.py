"""The Network and the passes over it."""
