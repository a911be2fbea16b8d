"""Thirty exported or published ONNX models with norms, each with valid inputs."""
