"""Serving on a Ray cluster: one gateway with the usual front ends, before replicas that run the usual data plane."""
