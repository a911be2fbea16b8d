"""Signal and noise of one tensor against another, and what kind of noise it is."""

import math
from functools import cached_property

import numpy as np

from normfold.io.tensors import MASKED, SMALLEST_HALF, Array
from normfold.verify.measure.formats import Format

_EXPLAINED = 0.6  # The share of the noise that a cause must account for.
_FEW_LEVELS = 24  # Of 256, below which a range is far too wide.
MOST_DB = 200.0  # Stands for no noise at all.

OVERFLOW, UNDERFLOW, CLIPPED, WRONG_SCALE = "overflow", "underflow", "clipped range", "wrong scale"


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return MOST_DB
    is_lost = not signal or not math.isfinite(noise)
    return -math.inf if is_lost else min(10 * math.log10(signal / noise), MOST_DB)


def is_fill(expected: Array, actual: Array) -> Array:
    """Where both hold a mask's fill, whose size does not matter, or the same infinity."""
    with np.errstate(invalid="ignore"):
        is_masked = (expected <= -MASKED) & (actual <= -MASKED)
        return np.asarray(
            is_masked | (~np.isfinite(expected) & ((expected == actual) | np.isnan(expected)))
        )


class Noise:
    """Fills, and the elements in `hidden`, do not count."""

    def __init__(self, expected: Array, actual: Array, hidden: Array | None = None) -> None:
        old, new = (np.asarray(a, np.float64).reshape(-1) for a in (expected, actual))
        ignored = is_fill(old, new) if hidden is None else is_fill(old, new) | hidden.reshape(-1)
        self._old, self._new = (old[~ignored], new[~ignored]) if ignored.any() else (old, new)
        with np.errstate(all="ignore"):
            self._apart = self._new - self._old
            self.signal, self.noise = _energy(self._old), _energy(self._apart)

    @property
    def snr(self) -> float:
        return decibels(self.signal, self.noise)

    @property
    def peak(self) -> float:
        return float(np.abs(self._old).max(initial=0))

    @property
    def worst(self) -> float:
        return float(np.abs(self._apart).max(initial=0))

    @property
    def cosine(self) -> float:
        """Of the finite elements."""
        new = np.where(np.isfinite(self._new), self._new, self._old)
        with np.errstate(all="ignore"):
            return float(
                np.nan_to_num(_product(self._old, new) / np.sqrt(self.signal * _energy(new)))
            )

    @cached_property
    def gain(self) -> float | None:
        """The one factor by which the tensor is off, if that is most of what is wrong."""
        if not self.signal or not 0 < self.noise < math.inf:
            return None
        excess = _product(self._old, self._apart) / self.signal
        return 1 + excess if excess**2 * self.signal > _EXPLAINED * self.noise else None

    def cause(self, used: Format, *, has_fixed_range: bool) -> tuple[str, str]:
        """A few words for it, and the figures that show it."""
        old, new, peak = self._old, self._new, self.peak
        if not np.isfinite(new).all():
            if used is Format.FLOAT16 and not np.isnan(new).any():
                return OVERFLOW, f"it reaches {peak:.3g}, and float16 ends at 65504"
            return "not a number", "the candidate has NaN or infinity where the reference has not"
        if used is Format.FLOAT16 and peak < SMALLEST_HALF:
            return UNDERFLOW, f"it stays below {peak:.3g}"
        if has_fixed_range and new.size:
            low, high = float(new.min()), float(new.max())
            is_stuck = (new == low) | (new == high)
            if (
                _energy(self._apart[is_stuck & (np.abs(old) > np.abs(new))])
                > _EXPLAINED * self.noise
                and low < high
            ):
                spans = f"{old.min():.3g} to {old.max():.3g} is cut to {low:.3g} to {high:.3g}"
                return CLIPPED, spans
        if (gain := self.gain) is not None:
            return WRONG_SCALE, f"it is {gain:.3g} times what it should be"
        if has_fixed_range and (levels := len(np.unique(new))) < min(_FEW_LEVELS, new.size / 8):
            return "range too wide", f"it uses only {levels} levels"
        return "other values", f"more than {used.label} explains"


def _product(a: Array, b: Array) -> float:
    return float(np.einsum("i,i->", a, b))


def _energy(values: Array) -> float:
    return _product(values, values)
