"""Preprocessors turn what a user sends, such as a JPEG file, into an engine's input tensors."""
