"""Read a model into ONNX IR. To add a format, write FORMAT_importer.py and give it a row in table.py."""
