"""Hold one layer to what its number formats allow."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from normfold.errors import RunError
from normfold.graph.dataflow import Dataflow
from normfold.io import protos, tensors
from normfold.io.tensors import Array
from normfold.runners.model import ModelRunner
from normfold.runners.rounding import nudged_feeds
from normfold.verify.inputs import probes
from normfold.verify.measure import formats, metrics, noise, ties
from normfold.verify.measure.formats import Format
from normfold.verify.measure.noise import Noise
from normfold.verify.measure.padding import Padding
from normfold.verify.pair.activations import Activations
from normfold.verify.pair.steps import Steps

_JITTER_MARGIN = 12  # dB below what one rounding step of its inputs costs a layer.
_RANGE_MARGIN = 6  # dB below an ideal 8-bit range, as a calibrated one may be twice as wide.
_MOST_RELIEF = 30  # dB by which an ill-conditioned layer's limit may drop.
_GAIN_SHOWS = 36  # dB, above which a gain is off by less than 2%.
_MOSTLY_BIAS = 0.1  # With less of its energy left, a tensor tells nothing about a gain.
_HOPELESS = 4  # dB, below which no format excuses a layer.


class Span(NamedTuple):
    """The nodes that make one tensor in each model, and the tensors from which they start."""

    end: str
    nodes: list[int]
    starts: list[str]
    old_end: str
    old_nodes: list[int]
    old_starts: list[str]


@dataclass
class Layer:
    """`name` is the reference's. `ops` are the candidate's last few."""

    name: str
    ops: str
    format: Format
    snr: float
    limit: float
    passes: bool
    cause: str = ""
    figures: str = ""


class Judge:
    """With a `tolerance`, that takes the place of the formats' limits."""

    def __init__(
        self,
        reference: ModelRunner,
        flows: tuple[Dataflow, Dataflow],
        truth: Activations,
        steps: Steps,
        padding: Padding | None,
        tolerance: tuple[float, float] | None,
    ) -> None:
        self._reference, (self._old, self._new) = reference, flows
        self._truth, self._steps, self._padding, self._tolerance = truth, steps, padding, tolerance
        self._lists = ties.lists(self._new)

    def snr(self, partner: str, value: Any) -> float | None:
        found = self._noise(self._truth[partner], value) if partner in self._truth else None
        return None if found is None else found.snr

    def _noise(self, expected: Any, actual: Any) -> Noise | None:
        """None for anything but numbers of one shape."""
        if not all(
            isinstance(a, np.ndarray) and a.dtype.kind in "fiub" for a in (expected, actual)
        ):
            return None
        hidden = self._padding.where(expected) if self._padding else None
        return Noise(expected, actual, hidden) if expected.shape == actual.shape else None

    def at_a_glance(self, span: Span, value: Any) -> Layer:
        return self._measured(span, value)[0]

    def _measured(self, span: Span, value: Any) -> tuple[Layer, Noise | None]:
        used = formats.coarsest(
            [*formats.of_nodes(self._new, span.nodes), *formats.of_nodes(self._old, span.old_nodes)]
        )
        expected = self._truth[span.old_end]
        if span.end in self._lists:
            value = ties.in_order(expected, value)
        layer = Layer(span.old_end, self._ops(span), used, noise.MOST_DB, used.least_snr, True)
        if (found := self._noise(expected, value)) is None:  # An output that is no plain tensor.
            gap = metrics.gap(expected, value)
            snr = noise.decibels(1, gap.error**2)
            return replace(
                layer,
                snr=snr,
                passes=snr >= layer.limit,
                cause="other values" * (snr < layer.limit),
                figures=gap.problem,
            ), None
        if found.gain is None and found.snr < _GAIN_SHOWS and expected.ndim > 1:
            found.gain = self._gain_without_bias(expected, value)
        is_scaled = abs((found.gain or 1) - 1) > used.most_gain_error
        passes = found.snr >= layer.limit and not is_scaled
        if self._tolerance is not None:
            allowed = self._tolerance[1] + self._tolerance[0] * found.peak
            passes = found.snr >= Format.FLOAT32.least_snr or found.worst <= allowed
            layer.limit = min(noise.decibels(found.peak**2, allowed**2), Format.FLOAT32.least_snr)
        return replace(layer, snr=found.snr, passes=passes), found

    def _gain_without_bias(self, expected: Array, actual: Array) -> float | None:
        channels = 1 if expected.ndim > 3 else expected.ndim - 1
        others = tuple(axis for axis in range(expected.ndim) if axis != channels)
        with np.errstate(all="ignore"):
            old, new = (a - a.mean(others, np.float32, keepdims=True) for a in (expected, actual))
        found, whole = Noise(old, new), Noise(expected, actual)
        return found.gain if found.signal > _MOSTLY_BIAS * whole.signal else None

    def layer(self, span: Span, value: Any) -> Layer:
        """With a second look at a failure, and its cause."""
        layer, found = self._measured(span, value)
        if layer.passes or found is None:
            return layer
        has_fixed_range = any(self._new.nodes[i].op_type == "QuantizeLinear" for i in span.nodes)
        layer.cause, layer.figures = found.cause(layer.format, has_fixed_range=has_fixed_range)
        if layer.cause == noise.UNDERFLOW and self._is_share(span.old_end):
            return replace(
                layer, snr=layer.limit, passes=True, cause=f"{layer.cause}, without effect"
            )
        if layer.cause != noise.OVERFLOW and (source := self._overflowing_input(span)):
            layer.cause, layer.figures = noise.OVERFLOW, f"its input '{source}' is beyond float16"
        elif (
            self._tolerance is None
            and layer.cause != noise.WRONG_SCALE
            and math.isfinite(layer.snr)
        ):
            with suppress(RunError):  # Then the usual limit stands.
                layer.limit = min(layer.limit, self._unavoidable(span, value, layer.format))
            if layer.snr >= layer.limit:
                return replace(layer, passes=True, cause="", figures="")
        with suppress(RunError):
            self._blame_the_kernel(span, layer)
        return layer

    def _blame_the_kernel(self, span: Span, layer: Layer) -> None:
        """Without VNNI, x86 adds pairs of uint8 × int8 products in 16 bits, and clips them."""
        if (value := self._steps.run_unsigned(span.nodes, span.starts, span.end)) is None:
            return
        if (unsigned := self.at_a_glance(span, value)).passes:
            layer.cause = "saturation"
            layer.figures = (
                "this CPU's kernel clips its sums, and with uint8 weights it keeps "
                f"{unsigned.snr:.1f} dB; quantize the weights to uint8, or check where you deploy"
            )

    def _is_share(self, name: str) -> bool:
        """A probability is read on a scale of 1, however small it is."""
        return probes.bounds(name, self._old) == (0, 1)

    def _overflowing_input(self, span: Span) -> str | None:
        if not any(self._new.halves.get(name) == ir.DataType.FLOAT16 for name in span.starts):
            return None
        values = ((name, self._truth[name]) for name in span.old_starts if name in self._truth)
        most = np.finfo(np.float16).max
        return next((n for n, v in values if tensors.is_float(v) and (v > most).any()), None)

    def _unavoidable(self, span: Span, value: Array, used: Format) -> float:
        """The limit for a layer that loses much to any rounding of its inputs."""
        if used is Format.INT8 and any(protos.is_quantizer(self._new.nodes[i]) for i in span.nodes):
            return max(self._with_ideal_ranges(span) - _RANGE_MARGIN, _HOPELESS)
        feeds = {name: self._steps.value(name) for name in span.starts}
        nudged = nudged_feeds(feeds, np.random.default_rng(0))
        (moved,) = self._steps.run_nodes(span.nodes, nudged, [span.end]).values()
        jitter = self._noise(value, moved)
        limit = math.inf if jitter is None else jitter.snr - _JITTER_MARGIN
        return max(limit, used.least_snr - _MOST_RELIEF, _HOPELESS)

    def _with_ideal_ranges(self, span: Span) -> float:
        """The reference's own ratio, on inputs of 256 levels from their least to their most."""
        if not all(name in self._truth for name in span.old_starts):
            return math.inf
        feeds = {name: _in_256_levels(self._truth[name]) for name in span.old_starts}
        if span.old_nodes:
            piece = self._old.piece(span.old_nodes, feeds, [span.old_end])
            (feeds,) = self._reference.of(piece).run_piece([feeds])
        found = self.snr(span.old_end, feeds[span.old_end])
        return math.inf if found is None else found

    def _ops(self, span: Span) -> str:
        nodes = (self._new.nodes[index] for index in span.nodes)
        shown = [node for node in nodes if self._new.varying.intersection(node.output)][-4:]
        return ", ".join(f"{node.op_type} '{node.name or node.output[0]}'" for node in shown)


def _in_256_levels(value: Any) -> Any:
    if not tensors.is_float(value) or not value.size or not np.isfinite(value).all():
        return value
    step = (max(float(value.max()), 0) - min(float(value.min()), 0)) / 255 or 1
    return np.asarray(np.rint(value / step) * step, value.dtype)
