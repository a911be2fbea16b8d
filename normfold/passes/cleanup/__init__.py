"""Passes that store constants which a model computes on every run."""
