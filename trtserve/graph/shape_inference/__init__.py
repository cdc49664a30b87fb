"""Symbolic shape inference, which follows the batch and other dynamic dimensions through a graph."""
