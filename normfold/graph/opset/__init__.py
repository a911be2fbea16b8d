"""Move a model to another opset without changing what it computes."""
