"""Backends compile a prepared graph and run the result."""
