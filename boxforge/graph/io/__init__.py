"""ONNX files: parsing and checking them, and keeping a large model's weights out of memory."""
