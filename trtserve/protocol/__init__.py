"""The gRPC messages, and tensors as they travel in them."""
