"""What onnxruntime's CUDA kernels cost, and which shapes they take. The tables lie beside this."""
