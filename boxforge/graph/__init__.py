"""Reading, editing and cutting ONNX graphs, on onnx-graphsurgeon."""
