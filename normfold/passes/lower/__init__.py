"""Write a model in the target's own ops, wherever those are faster."""
