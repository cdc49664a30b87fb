"""Backends compile a prepared graph into a payload (a TensorRT plan, or ONNX for the CPU) and run it."""
