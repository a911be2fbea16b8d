"""`--simplify`: onnxscript's constant folder and onnx-ir's passes, kept to what is safe."""
