"""Serving on a Ray cluster: one gateway has the usual front ends, and forwards to replicas that run the models."""
