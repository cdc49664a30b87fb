"""Schedulers queue a model's requests and hand them to its execution contexts."""
