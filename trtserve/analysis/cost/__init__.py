"""Count a model's tensor sizes, operations and weights, for each fused layer."""
