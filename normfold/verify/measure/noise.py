"""Signal and noise of one tensor against another, and what kind of noise it is."""

import math
from functools import cached_property

import numpy as np

from normfold.io.tensors import MASKED, SMALLEST_HALF, Array
from normfold.verify import limits
from normfold.verify.measure.formats import Format

MOST_DB = 200.0  # Stands for no noise at all.

OVERFLOW, UNDERFLOW, CLIPPED, WRONG_SCALE = "overflow", "underflow", "clipped range", "wrong scale"


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return MOST_DB
    is_lost = not signal or not math.isfinite(noise)
    return -math.inf if is_lost else min(10 * math.log10(signal / noise), MOST_DB)


def fills(expected: Array, actual: Array) -> Array | None:
    """Where, if anywhere, both hold the same infinity or a mask's fill of any size."""
    if (
        expected.dtype.kind != "f"
        or -MASKED < expected.min(initial=0) <= expected.max(initial=0) < np.inf
    ):
        return None
    with np.errstate(invalid="ignore"):
        is_masked = (expected <= -MASKED) & (actual <= -MASKED)
        is_alike = ~np.isfinite(expected) & ((expected == actual) | np.isnan(expected))
    return np.asarray(is_masked | is_alike)


def louder_channels(values: Array) -> Array | None:
    """Where channels have units of their own, as boxes in pixels beside scores: all but the finest.

    Channels that stay within 1 share one scale, and those that stay near 0 are dead.
    """
    if values.ndim < 2 or values.dtype.kind != "f" or not values.size:
        return None
    ignored = fills(values, values)
    sizes = np.abs(values if ignored is None else np.where(ignored, 0, values))
    for axis in dict.fromkeys((1, values.ndim - 1)):
        if values.size < limits.MANY_NUMBERS * values.shape[axis]:
            continue  # A logit or two may lie near 0 by chance.
        peaks = sizes.max(tuple(a for a in range(values.ndim) if a != axis), keepdims=True)
        ranked = np.sort(peaks, None).astype(np.float64)
        below, above = ranked[:-1], ranked[1:]
        is_gap = (above >= limits.OWN_UNITS * below) & (above > 1) & (below > limits.OWN_UNITS**-2)
        if is_gap.any():
            return np.broadcast_to(peaks > below[is_gap][0], values.shape)
    return None


def lost_mean(expected: Array, actual: Array, axis: int) -> Array | None:
    """The mean along an axis that `expected` has, if `actual` is centred there."""
    with np.errstate(all="ignore"):
        old, new = (a.mean(axis, np.float64, keepdims=True) for a in (expected, actual))
    return old if dot(new) * limits.CLEARLY_MORE**2 < dot(old) else None


def is_centred(expected: Array, actual: Array) -> bool:
    """Whether `actual` lacks a mean of the channels that `expected` has."""
    axes = {1, expected.ndim - 1} if expected.ndim > 1 else ()
    return any(lost_mean(expected, actual, axis) is not None for axis in axes)


class Noise:
    """The elements in any of `hidden` do not count, nor do fills, where there `may_be_fills`."""

    def __init__(
        self, expected: Array, actual: Array, *hidden: Array | None, may_be_fills: bool = True
    ) -> None:
        old, new = (np.asarray(a, np.float64).reshape(-1) for a in (expected, actual))
        filled = fills(old, new) if may_be_fills or not np.isfinite(old).all() else None
        if ignored := [h.reshape(-1) for h in (filled, *hidden) if h is not None]:
            kept = ~np.logical_or.reduce(ignored)
            old, new = old[kept], new[kept]
        with np.errstate(all="ignore"):
            self._old, self._new, self._apart = old, new, new - old
            self.signal, self.noise = dot(old), dot(self._apart)

    @property
    def snr(self) -> float:
        return decibels(self.signal, self.noise)

    @property
    def peak(self) -> float:
        return float(np.abs(self._old).max(initial=0))

    @property
    def worst(self) -> float:
        return float(np.abs(self._apart).max(initial=0))

    @cached_property
    def gain(self) -> float | None:
        """The one factor by which the tensor is off, if that is most of what is wrong."""
        if not self.signal or not 0 < self.noise < math.inf:
            return None
        excess = dot(self._old, self._apart) / self.signal
        rest = self.noise - excess**2 * self.signal
        # A factor that makes the tensor louder has done so to the rest of the noise too.
        rest /= max(dot(self._new) / self.signal, 1)
        return 1 + excess if rest < (1 - limits.EXPLAINED) * self.noise else None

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
            is_cut = ((new == low) | (new == high)) & (np.abs(old) > np.abs(new))
            if low < high and dot(self._apart[is_cut]) > limits.EXPLAINED * self.noise:
                spans = f"{old.min():.3g} to {old.max():.3g} is cut to {low:.3g} to {high:.3g}"
                return CLIPPED, spans
        if (gain := self.gain) is not None:
            return WRONG_SCALE, f"it is {gain:.3g} times what it should be"
        levels = len(np.unique(new))
        if has_fixed_range and levels < min(2 * limits.MANY_NUMBERS, new.size / limits.SMALL_COUNT):
            return "range too wide", f"it uses only {levels} levels"
        return "other values", f"more than {used.label} explains"


def dot(a: Array, b: Array | None = None) -> float:
    """Of all elements; of one array, its energy."""
    return float(np.einsum("i,i->", a.reshape(-1), (a if b is None else b).reshape(-1)))
