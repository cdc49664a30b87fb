"""Read a model file into ONNX IR: one module for each file format."""
