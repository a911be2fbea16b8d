"""onnxruntime, in a child process."""
