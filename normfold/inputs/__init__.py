"""Inputs for a model: the user's files, or made-up ones."""
