"""The engine file: its container and its manifest."""
