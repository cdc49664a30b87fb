"""Predict which nodes a Jetson's DLA can run, and explain why the others fall back to the GPU."""
