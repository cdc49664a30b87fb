"""Import models into ONNX IR, infer their shapes and rewrite their graphs."""
