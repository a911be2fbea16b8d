"""What a conversion costs each output: signal-to-noise, centred cosine and top-1 agreement."""

import math
from collections.abc import Iterator

import numpy as np

from normfold.io import tensors
from normfold.io.tensors import Array
from normfold.options import Feeds
from normfold.records import Fidelity
from normfold.verify.measure import noise
from normfold.verify.measure.noise import Noise
from normfold.verify.measure.padding import Padding

Run = tuple[Feeds, Feeds, Padding | None]
"""The expected and the actual outputs for one input, and what its mask hides."""

_FEWEST_TO_CENTRE = 3  # Two numbers less their mean always have a cosine of 1 or -1.


def fidelity(name: str, provider: str, runs: list[Run]) -> Fidelity:
    """Over all runs together. A figure is None where it means nothing."""
    signal = error = product = old_energy = new_energy = 0.0
    same = ranked = 0
    for old, new in (pair for run in runs for pair in _rows(name, run)):
        if old.dtype.kind != "f":
            same, ranked = same + int((old == new).sum()), ranked + old.size
        elif old.shape[1] > 1:
            same, ranked = same + int((old.argmax(1) == new.argmax(1)).sum()), ranked + len(old)
        found = Noise(old, new)
        signal, error = signal + found.signal, error + found.noise
        with np.errstate(all="ignore"):
            a, b = (_centred(rows, ~noise.is_fill(old, new)) for rows in (old, new))
            product += float((a * b).sum())
            old_energy, new_energy = (
                old_energy + float((a * a).sum()),
                new_energy + float((b * b).sum()),
            )
    cosine = product / math.sqrt(old_energy * new_energy) if new_energy * old_energy else 0.0
    return Fidelity(
        name,
        provider,
        noise.decibels(signal, error) if signal or error or ranked else None,
        cosine if old_energy else None,
        same / ranked if ranked else None,
    )


def _rows(name: str, run: Run) -> Iterator[tuple[Array, Array]]:
    """The numbers as rows of classes: the channels of an image, and otherwise the last axis."""
    expected, actual, padding = run
    for old, new in zip(tensors.arrays_in(expected[name]), tensors.arrays_in(actual[name])):
        if old.shape != new.shape or not old.size or old.dtype.kind not in "fiub":
            continue
        if padding is not None and padding.where(old) is not None:
            old, new = padding.visible(old), padding.visible(new)
        elif (old.ndim > 3 and old.shape[1] <= old.shape[-1]) or old.shape[2:] == (1, 1):
            old, new = np.moveaxis(old, 1, -1), np.moveaxis(new, 1, -1)
        width = old.shape[-1] if old.ndim > 1 else 1
        if old.size:
            yield old.reshape(-1, width), new.reshape(-1, width)


def _centred(rows: Array, counts: Array) -> Array:
    """A shift that all classes share changes no decision, and would flatter the cosine."""
    axis = 1 if rows.shape[1] >= _FEWEST_TO_CENTRE else None
    kept = np.where(counts, rows, 0).astype(np.float64)
    mean = kept.sum(axis, keepdims=True) / np.maximum(counts.sum(axis, keepdims=True), 1)
    return np.where(counts, kept - mean, 0)
