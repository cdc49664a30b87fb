"""Inputs for a model: files, images and generated tensors."""
