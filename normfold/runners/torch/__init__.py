"""Torch modules as references. Only these files import torch, and only once one is given."""
