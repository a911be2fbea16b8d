"""Passes that bring a model within what its target loads."""
