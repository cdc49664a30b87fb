"""Measure a plan's or an engine's error against the source model, and check it against a budget."""
