"""Passes that write a decomposed norm as one op."""
