"""Whether a runtime's outputs are a model's."""

import math
from collections.abc import Sequence

import numpy as np

from normfold.io.tensors import Array

WORKS, STILL_WORKS = 35, 25  # In dB. Runtimes in float16 keep 55, and their faults under 15.


def decibels(expected: Sequence[Array], actual: Sequence[Array]) -> float:
    """Some runtimes drop or add axes of 1."""
    if [np.squeeze(a).shape for a in expected] != [np.squeeze(a).shape for a in actual]:
        return -math.inf
    pairs = ((np.squeeze(a).astype(float), np.squeeze(b)) for a, b in zip(expected, actual))
    errors = [np.linalg.norm((a - b).flat) / (np.linalg.norm(a.flat) or 1) for a, b in pairs]
    return -20 * math.log10(max(errors) or 1e-20) if np.isfinite(errors).all() else -math.inf
