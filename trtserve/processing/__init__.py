"""Preprocessing before an engine runs, and postprocessing after it."""
