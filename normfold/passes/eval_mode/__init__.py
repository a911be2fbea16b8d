"""Passes that turn a training graph into an inference graph."""
