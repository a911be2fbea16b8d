"""Find what stands for what in two models: inputs, outputs, tensors and layers."""
