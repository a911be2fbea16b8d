"""Hold one lossy layer to what its number formats allow, on the reference's activations."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.errors import RunError
from normfold.io import protos, tensors
from normfold.io.tensors import Array
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.runners.rounding import nudged_feeds
from normfold.runners.unsigned import with_unsigned_weights
from normfold.verify import limits
from normfold.verify.inputs import probes
from normfold.verify.measure import formats, metrics, noise, ties
from normfold.verify.measure.formats import Format
from normfold.verify.measure.noise import Noise
from normfold.verify.measure.padding import Padding
from normfold.verify.pair.sides import Segment, Sides

# Ops that keep each channel apart from the others.
_KEEP = table.names(Trait.PICKS | Trait.CAST | Trait.QUANTIZED) - table.names(Trait.LINEAR)
_KEEP |= {"Concat"}


@dataclass
class Layer:
    """What one segment loses. `snr` and `limit` are in dB."""

    segment: Segment
    format: Format
    snr: float
    limit: float
    passes: bool
    cause: str = ""
    figures: str = ""

    @property
    def fits(self) -> bool:
        """Whether its two ends stand for each other."""
        return self.passes or (self.format is Format.FLOAT32 and self.snr >= limits.PAIRED_DB)

    def harmless(self) -> "Layer":
        return replace(self, snr=self.limit, passes=True, cause=f"{self.cause}, without effect")


class Losses:
    """A layer passes within a tolerance, and within its formats' limits if `permitted`."""

    def __init__(self, sides: Sides, padding: Padding, *, permitted: bool) -> None:
        self._sides, self._old, self._new, self._truth = sides, sides.old, sides.new, sides.truth
        self._padding, self._permitted = padding, permitted
        self.lists = ties.lists(sides.new)
        self._of_node = cache(lambda flow, index: [*formats.of_nodes(flow, [index])])

    def format(self, segment: Segment) -> Format:
        """The coarsest in it that counts."""
        if not self._sides.is_lossy:
            return Format.FLOAT32
        ends = (self._old, segment.old_nodes), (self._new, segment.nodes)
        found = [item for flow, nodes in ends for at in nodes for item in self._of_node(flow, at)]
        own = formats.of_type(self._old.halves.get(segment.old_end, ir.DataType.FLOAT))
        return formats.coarsest([own, *found])

    def is_lossy(self, segment: Segment) -> bool:
        return self.format(segment) is not Format.FLOAT32

    def has_fixed_range(self, segment: Segment) -> bool:
        return any(table.of(self._new.nodes[i]).output_scale is not None for i in segment.nodes)

    def at_a_glance(self, segment: Segment, value: Any) -> Layer:
        return self._measured(segment, value)[0]

    def layer(self, segment: Segment, feeds: Feeds) -> Layer:
        """With a second look at a failure, and its cause. `feeds` are the candidate's."""
        piece = self._sides.new_piece(segment, feeds)
        value = piece.run_piece([feeds])[0][segment.end]
        layer, found = self._measured(segment, value)
        if layer.passes or found is None or layer.cause:
            return layer
        is_fixed = self.has_fixed_range(segment)
        layer.cause, layer.figures = found.cause(layer.format, has_fixed_range=is_fixed)
        bounds = table.of(probes.source(segment.old_end, self._old)).bounds
        if layer.cause == noise.UNDERFLOW and bounds == (0, 1):
            return layer.harmless()  # A probability is read on a scale of 1, however small it is.
        if layer.cause != noise.OVERFLOW and (source := self._overflowing_input(segment)):
            layer.cause, layer.figures = noise.OVERFLOW, f"its input '{source}' is beyond float16"
        elif self._permitted and layer.cause != noise.WRONG_SCALE and math.isfinite(layer.snr):
            with suppress(RunError):  # Then the usual limit stands.
                layer.limit = min(layer.limit, self._unavoidable(layer, feeds, value))
            if layer.snr >= layer.limit:
                return replace(layer, passes=True, cause="", figures="")
        # Without VNNI, x86 adds pairs of uint8 × int8 products in 16 bits, and clips them.
        if (unsigned := with_unsigned_weights(piece.model)) is not None:
            with suppress(RunError):
                (results,) = piece.of(unsigned).run_piece([feeds])
                if (other := self.at_a_glance(segment, results[segment.end])).passes:
                    layer.cause = "saturation"
                    layer.figures = (
                        "this CPU's kernel clips its sums, and with uint8 weights it keeps "
                        f"{other.snr:.1f} dB; quantize the weights to uint8, or check where you "
                        "deploy"
                    )
        return layer

    def _noise(self, expected: Any, actual: Any, hidden: Array | None = None) -> Noise | None:
        """None for anything but numbers of one shape."""
        both = (isinstance(a, np.ndarray) and a.dtype.kind in "fiub" for a in (expected, actual))
        if not all(both) or expected.shape != actual.shape:
            return None
        return Noise(expected, actual, hidden, self._padding.where(expected))

    def _measured(self, segment: Segment, value: Any) -> tuple[Layer, Noise | None]:
        used, expected = self.format(segment), self._truth[segment.old_end]
        if segment.end in self.lists:
            value = ties.in_order(expected, value)
        if (found := self._noise(expected, value)) is None:  # An output that is no plain tensor.
            gap = metrics.gap(expected, value)
            snr = noise.decibels(1, gap.error**2)
            cause = "other values" * (snr < used.least_snr)
            return Layer(segment, used, snr, used.least_snr, not cause, cause, gap.problem), None
        layer = self.held(segment, found, is_scaled=self._is_scaled(found, used, expected, value))
        if layer.passes and used is not Format.FLOAT32 and segment.end in self._unmixed:
            louder = noise.louder_channels(expected)
            finer = None if louder is None else self._noise(expected, value, louder)
            if finer and not (own := self.held(segment, finer)).passes:
                figures = (
                    f"channels within {finer.peak:.3g} are lost beside others of {found.peak:.3g}"
                )
                return replace(own, cause="shared range", figures=figures), finer
        return layer, found

    def held(self, segment: Segment, found: Noise, *, is_scaled: bool = False) -> Layer:
        used = self.format(segment)
        limit, passes = used.least_snr, found.snr >= used.least_snr and not is_scaled
        if (tolerance := self._sides.settings.tolerance) and used is not Format.FLOAT32:
            allowed = tolerance[1] + tolerance[0] * found.peak
            passes = (passes and self._permitted) or found.worst <= allowed
            limit = limit if self._permitted else noise.decibels(found.peak**2, allowed**2)
        return Layer(segment, used, found.snr, limit, passes)

    def _is_scaled(self, found: Noise, used: Format, expected: Array, actual: Array) -> bool:
        """A large bias, which a wrong scale leaves as it is, may hide one."""
        may_hide = found.noise * limits.OWN_UNITS > found.signal * used.most_gain_error**2
        if may_hide and found.gain is None and expected.ndim > 1:
            channels = 1 if expected.ndim > 3 else expected.ndim - 1
            others = tuple(axis for axis in range(expected.ndim) if axis != channels)
            with np.errstate(all="ignore"):
                bare = Noise(
                    *(a - a.mean(others, np.float32, keepdims=True) for a in (expected, actual))
                )
            found.gain = bare.gain if bare.signal * limits.OWN_UNITS > found.signal else None
        return may_hide and abs((found.gain or 1) - 1) > used.most_gain_error

    @cached_property
    def _unmixed(self) -> set[str]:
        """The tensors whose channels reach an output as they are. Others have no units."""
        new = self._new
        return set(new.reached(new.outputs, lambda node, _: node.op_type in _KEEP, backward=True))

    def _overflowing_input(self, segment: Segment) -> str | None:
        halves = (
            old for new, old in segment.starts if self._new.halves.get(new) == ir.DataType.FLOAT16
        )
        most = np.finfo(np.float16).max
        return next((name for name in halves if (self._truth[name] > most).any()), None)

    def _unavoidable(self, layer: Layer, feeds: Feeds, value: Array) -> float:
        """The limit for a layer that loses much to any rounding of its inputs."""
        segment = layer.segment
        quantizes = any(protos.is_quantizer(self._new.nodes[index]) for index in segment.nodes)
        if layer.format is Format.INT8 and quantizes:
            ideal = {name: _in_256_levels(self._truth[name]) for name in segment.old_starts}
            (moved,) = self._sides.old_piece(segment, ideal).run_piece([ideal])[0].values()
            found, relief = self._noise(self._truth[segment.old_end], moved), limits.RANGE_RELIEF_DB
        else:
            nudged = nudged_feeds(feeds, np.random.default_rng(0))
            (moved,) = self._sides.new_piece(segment, feeds).run_piece([nudged])[0].values()
            found, relief = self._noise(value, moved), limits.ROUNDING_RELIEF_DB
        limit = math.inf if found is None else found.snr - relief
        return max(limit, layer.format.least_snr - limits.MOST_RELIEF_DB, limits.HOPELESS_DB)


def _in_256_levels(value: Any) -> Any:
    if not tensors.is_float(value) or not value.size or not np.isfinite(value).all():
        return value
    step = (max(float(value.max()), 0) - min(float(value.min()), 0)) / 255 or 1
    return np.asarray(np.rint(value / step) * step, value.dtype)
