"""Hold one lossy layer to what its number formats allow, on the reference's activations."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.errors import RunError
from normfold.io import tensors
from normfold.io.tensors import LARGEST_HALF, Array
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.runners.rounding import nudged_feeds
from normfold.runners.unsigned import with_unsigned_weights
from normfold.verify import limits
from normfold.verify.inputs import probes
from normfold.verify.measure import metrics, noise
from normfold.verify.measure.formats import Format
from normfold.verify.measure.noise import Noise
from normfold.verify.pair.side import Segment
from normfold.verify.pair.sides import Sides

# Ops that keep each channel apart from the others.
_KEEP = table.names(Trait.PICKS | Trait.CAST | Trait.QUANTIZED) - table.names(Trait.LINEAR)
_KEEP |= {"Concat"}
_SATURATION = (
    "this CPU's kernel clips its sums, and with uint8 weights it keeps {:.1f} dB; "
    "quantize the weights to uint8, or check where you deploy"
)


@dataclass
class Layer:
    """What one segment loses. `snr` and `limit` are in dB."""

    segment: Segment
    snr: float
    limit: float
    passes: bool
    cause: str = ""
    figures: str = ""

    @property
    def fits(self) -> bool:
        """Whether its two ends stand for each other."""
        return self.passes or (not self.segment.is_lossy and self.snr >= limits.PAIRED_DB)

    def harmless(self) -> "Layer":
        return replace(self, snr=self.limit, passes=True, cause=f"{self.cause}, without effect")


class Losses:
    """A layer passes within a tolerance, and within its formats' limits if `permitted`."""

    def __init__(self, sides: Sides, *, permitted: bool) -> None:
        self._sides, self._old, self._new, self._truth = sides, sides.old, sides.new, sides.truth
        self.is_permitted = permitted

    def comparable(self, name: str, expected: Any, actual: Any) -> Any:
        """A tensor of the candidate, less the differences that do not count."""
        return self._sides.in_order(name, expected, actual)

    def at_a_glance(self, segment: Segment, value: Any) -> Layer:
        return self._measured(segment, value)[0]

    def layer(self, segment: Segment, feeds: Feeds) -> Layer:
        """With a second look at a failure, and its cause. `feeds` are the candidate's."""
        layer, found = self._measured(segment, value := segment.new.run(feeds))
        if layer.passes or found is None or layer.cause:
            return layer
        is_fixed = segment.has_fixed_range
        layer.cause, layer.figures = found.cause(segment.format, has_fixed_range=is_fixed)
        bounds = table.of(probes.source(segment.old.end, self._old)).bounds
        if layer.cause == noise.UNDERFLOW and bounds == (0, 1):
            return layer.harmless()  # A probability is read on a scale of 1, however small it is.
        starts = zip(map(self._new.halves.get, segment.new.starts), segment.partners)
        halves = (name for dtype, name in starts if dtype == ir.DataType.FLOAT16)
        beyond = next((name for name in halves if (self._truth[name] > LARGEST_HALF).any()), None)
        if layer.cause != noise.OVERFLOW and beyond:
            layer.cause, layer.figures = noise.OVERFLOW, f"its input '{beyond}' is beyond float16"
        elif self.is_permitted and layer.cause != noise.WRONG_SCALE and math.isfinite(layer.snr):
            with suppress(RunError):  # Then the usual limit stands.
                layer.limit = min(layer.limit, self._unavoidable(segment, feeds, value))
            if layer.snr >= layer.limit:
                return replace(layer, passes=True, cause="", figures="")
        # Without VNNI, x86 adds pairs of uint8 × int8 products in 16 bits, and clips them.
        if (unsigned := with_unsigned_weights(segment.new.alone(feeds).model)) is not None:
            with suppress(RunError):
                (results,) = self._new.runner.of(unsigned).run_piece([feeds])
                if (other := self.at_a_glance(segment, results[segment.new.end])).passes:
                    layer.cause = "saturation"
                    layer.figures = _SATURATION.format(other.snr)
        return layer

    def _noise(
        self, segment: Segment, expected: Any, actual: Any, hidden: Array | None = None
    ) -> Noise | None:
        """None for anything but numbers of one shape."""
        both = (isinstance(a, np.ndarray) and a.dtype.kind in "fiub" for a in (expected, actual))
        if not all(both) or expected.shape != actual.shape:
            return None
        padded = self._sides.padding.where(expected)
        return Noise(expected, actual, hidden, padded, may_be_fills=not self._is_weighed(segment))

    def _is_weighed(self, segment: Segment) -> bool:
        """Whether it ends in a layer with a weight, whose largest results only look like fills."""
        old, made = self._old, [segment.old.end]
        if (node := old.maker(made[0])).op_type == "Add":  # Its bias.
            made = [name for name in node.input if name in old.dynamic]
        node = old.maker(made[0]) if len(made) == 1 else node
        return Trait.LINEAR in table.of(node) and node.input[1] not in old.dynamic

    def _measured(self, segment: Segment, value: Any) -> tuple[Layer, Noise | None]:
        used, expected = segment.format, self._truth[segment.old.end]
        value = self.comparable(segment.new.end, expected, value)
        found = self._noise(segment, expected, value)
        if found is None:  # An output that is no plain tensor.
            gap = metrics.gap(expected, value)
            snr = noise.decibels(1, gap.error**2)
            cause = "other values" if snr < used.least_snr else ""
            return Layer(segment, snr, used.least_snr, not cause, cause, gap.problem), None
        layer = self.held(segment, found, is_scaled=self._is_scaled(found, used, expected, value))
        if layer.passes and segment.is_lossy and segment.new.end in self._unmixed:
            louder = noise.louder_channels(expected)
            finer = None if louder is None else self._noise(segment, expected, value, louder)
            if finer and not (own := self.held(segment, finer)).passes:
                how = f"channels within {finer.peak:.3g} are lost beside others of {found.peak:.3g}"
                return replace(own, cause="shared range", figures=how), finer
        return layer, found

    def held(self, segment: Segment, found: Noise, *, is_scaled: bool = False) -> Layer:
        used = segment.format
        limit, passes = used.least_snr, found.snr >= used.least_snr and not is_scaled
        if (tolerance := self._sides.settings.tolerance) and segment.is_lossy:
            allowed = tolerance[1] + tolerance[0] * found.peak
            passes = (passes and self.is_permitted) or found.worst <= allowed
            limit = limit if self.is_permitted else noise.decibels(found.peak**2, allowed**2)
        return Layer(segment, found.snr, limit, passes)

    def _is_scaled(self, found: Noise, used: Format, expected: Array, actual: Array) -> bool:
        """A large bias, which a wrong scale leaves as it is, may hide one."""
        may_hide = found.noise * limits.OWN_UNITS > found.signal * used.most_gain_error**2
        if may_hide and found.gain is None and expected.ndim > 1:
            channels = 1 if expected.ndim > 3 else expected.ndim - 1
            axes = tuple(axis for axis in range(expected.ndim) if axis != channels)
            with np.errstate(all="ignore"):
                old, new = (a - a.mean(axes, np.float32, keepdims=True) for a in (expected, actual))
            bare = Noise(old, new)
            found.gain = bare.gain if bare.signal * limits.OWN_UNITS > found.signal else None
        return may_hide and abs((found.gain or 1) - 1) > used.most_gain_error

    @cached_property
    def _unmixed(self) -> set[str]:
        """The tensors whose channels reach an output as they are. Others have no units."""
        new = self._new
        return set(new.reached(new.outputs, lambda node, _: node.op_type in _KEEP, backward=True))

    def _unavoidable(self, segment: Segment, feeds: Feeds, value: Array) -> float:
        """The limit for a layer that loses much to any rounding of its inputs."""
        if segment.format is Format.INT8 and segment.new.having(Trait.QUANTIZER):
            moved = segment.old.run({n: _in_256_levels(self._truth[n]) for n in segment.old.starts})
            found = self._noise(segment, self._truth[segment.old.end], moved)
            relief = limits.RANGE_RELIEF_DB
        else:
            moved = segment.new.run(nudged_feeds(feeds, np.random.default_rng(0)))
            found, relief = self._noise(segment, value, moved), limits.ROUNDING_RELIEF_DB
        limit = math.inf if found is None else found.snr - relief
        return max(limit, segment.format.least_snr - limits.MOST_RELIEF_DB, limits.HOPELESS_DB)


def _in_256_levels(value: Any) -> Any:
    if not tensors.is_float(value) or not value.size or not np.isfinite(value).all():
        return value
    step = (max(float(value.max()), 0) - min(float(value.min()), 0)) / 255 or 1
    return np.asarray(np.rint(value / step) * step, value.dtype)
