"""Plan the memory of a model's activations."""
