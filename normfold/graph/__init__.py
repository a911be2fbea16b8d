"""Reading, describing, editing and writing ONNX graphs."""
