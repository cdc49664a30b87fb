"""Sample data for a model: array and image files, labels, and generated tensors."""
