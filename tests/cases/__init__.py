"""Tiny graphs: what must be optimized, and look-alikes that must keep their meaning."""

from tests.cases import folds, fusions, training, traps
from tests.cases.registry import REGISTRY

__all__ = ["REGISTRY", "folds", "fusions", "training", "traps"]
