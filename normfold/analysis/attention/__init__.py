"""Recognise softmax(s·QKᵀ + bias)·V, and the rotary positions before it."""
