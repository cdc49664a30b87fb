"""Postprocessors turn an engine's output tensors into what a user gets."""
