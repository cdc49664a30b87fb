"""Decide which input shapes an engine accepts, and whether requests may be batched."""
