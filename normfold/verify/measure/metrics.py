"""How far two results are apart, and how far rounding alone could have taken them."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from normfold.io import tensors
from normfold.io.tensors import MASKED, Array
from normfold.records import Comparison, Verdict, Worst
from normfold.verify import limits

_GAIN_POINTS = 2048  # For each channel; rounding averages out to below the limit over these.
# Another runtime, or all the layers before a tensor, round otherwise in every op.
WHOLE_MODEL_ERROR = limits.JITTER_FACTOR * limits.FLOAT32_ERROR


@dataclass
class Gap:
    """`error` is max|difference| / max|reference|, and infinite if there is a `problem`."""

    error: float = 0.0
    worst: Worst | None = None
    problem: str = ""


def widest(*gaps: Gap) -> Gap:
    return max(gaps, key=lambda item: item.error, default=Gap())


def gap(reference: Any, candidate: Any, tolerance: tuple[float, float] | None = None) -> Gap:
    """With a tolerance (rtol, atol), the error is in units of atol + rtol·|reference|."""
    if isinstance(reference, dict) and isinstance(candidate, dict):
        if reference.keys() != candidate.keys():
            return Gap(math.inf, problem="the maps have different keys")
        reference, candidate = (np.array([m[k] for k in reference]) for m in (reference, candidate))
    elif isinstance(reference, list) or reference is None:
        if type(candidate) is not type(reference) or len(candidate or ()) != len(reference or ()):
            return Gap(math.inf, problem="the sequences or optionals differ in length")
        return widest(*(gap(a, b, tolerance) for a, b in zip(reference or (), candidate or ())))
    a, b = np.asarray(reference), np.asarray(candidate)
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        wanted, found = (f"{array.dtype}{list(array.shape)}" for array in (a, b))
        return Gap(math.inf, problem=f"it is {found}, and should be {wanted}")
    if np.array_equal(a, b):
        return Gap()
    if a.dtype.kind not in "fiub":
        return Gap(math.inf, problem="the strings differ")
    return _numeric_gap(a, b, tolerance)


def differences(x: Array, y: Array) -> tuple[Array, Array]:
    """|x − y| and |x|. Both are 0 where the two hold the same infinity, or NaN."""
    with np.errstate(all="ignore"):
        apart, size = np.abs(x - y), np.abs(x)
    if np.isfinite(apart.max()):
        return apart, size
    alike = (x == y) | (np.isnan(x) & np.isnan(y))
    apart = np.where(alike, 0, np.nan_to_num(apart, nan=np.inf, posinf=np.inf))
    return apart, np.where(np.isfinite(x), size, 0)


def _numeric_gap(a: Array, b: Array, tolerance: tuple[float, float] | None) -> Gap:
    wide = np.float32 if a.dtype in (np.float16, np.float32) else np.float64
    x, y = np.atleast_1d(a.astype(wide, copy=False), b.astype(wide, copy=False))
    apart, size = differences(x, y)
    with np.errstate(all="ignore"):
        if tolerance is not None:
            apart = np.where(apart > 0, apart / (tolerance[1] + tolerance[0] * size), 0)
        elif a.dtype.kind == "f":
            apart = apart / _scale(size, a.dtype)
        else:  # float64 cannot tell all large integers apart.
            apart = np.maximum(apart, a != b)
    index = np.unravel_index(apart.argmax(), apart.shape)
    worst = Worst([int(i) for i in index[: a.ndim]], float(x[index]), float(y[index]))
    if math.isfinite(worst.reference) and not math.isfinite(worst.candidate):
        return Gap(math.inf, worst, "the candidate has NaN or infinity where the reference has not")
    return Gap(float(apart[index]), worst)


def _scale(size: Array, dtype: "np.dtype[Any]") -> Array | float:
    """The largest entry, apart from masked ones, which would hide every other difference."""
    largest = float(size.max())
    if largest >= MASKED:
        is_masked = size >= max(MASKED, largest / limits.FAR_MORE)
        rest = float(size.max(where=~is_masked, initial=0))
        if 0 < rest * limits.OWN_UNITS < size.min(where=is_masked, initial=largest):
            return np.where(is_masked, size, rest)
    return max(largest, float(np.finfo(dtype).smallest_normal))


def scale_of(reference: Array) -> float:
    """What the error of such a tensor is a share of."""
    size = np.nan_to_num(np.abs(reference), nan=0, posinf=0)
    return float(np.min(_scale(size, size.dtype)))


def as_share(tolerance: tuple[float, float], reference: Any) -> float:
    """--rtol and --atol as a limit on the error of a tensor inside a model."""
    arrays = (a for a in tensors.arrays_in(reference) if a.dtype.kind == "f" and a.size)
    largest = max(map(scale_of, arrays), default=math.inf)
    return tolerance[0] + tolerance[1] / largest


def gain_error(reference: Array, candidate: Array, axis: int) -> tuple[int, float]:
    """The channel whose gain is furthest off, and by how much at least.

    Rounding is uncorrelated with the signal and averages out, while a wrong scale does not. So
    this sees scale errors that are smaller than the largest rounding error.
    """
    old, new = (
        np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)[:, :_GAIN_POINTS].astype(float)
        for array in (reference, candidate)
    )
    if (count := old.shape[1]) < limits.MANY_NUMBERS:
        return 0, 0.0
    signal, apart = old - old.mean(1, keepdims=True), new - old
    with np.errstate(all="ignore"):
        energy = (signal**2).sum(1)
        gain = (signal * apart).sum(1) / energy
        doubt = np.sqrt((apart - gain[:, None] * signal).var(1) / energy)
        # A signal that moves by only a few rounding steps says nothing about gain.
        is_resolved = np.sqrt(energy / count) * limits.FAR_MORE > np.abs(old).max(1)
        certain = np.where(is_resolved, np.abs(gain) - limits.GAIN_SIGMAS * doubt, 0)
    channel = int(np.nan_to_num(certain).argmax())
    return channel, float(certain[channel])


def joined(*clauses: str) -> str:
    """For a comparison's detail. Empty ones are left out."""
    return "; ".join(filter(None, clauses))


def judge(subject: Comparison, gap: Gap, limit: float) -> Comparison:
    agrees = gap.error <= limit
    return replace(
        subject,
        verdict=Verdict.AGREE if agrees else Verdict.DIFFER,
        error=gap.error,
        limit=limit,
        worst=None if agrees else gap.worst,
        detail=joined(gap.problem, subject.detail),
    )
