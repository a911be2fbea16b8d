"""The inputs of one segment: its real ones, and probes that are aimed at how its sides differ."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from normfold.graph import epsilons, nodes
from normfold.io import tensors
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import MASKED, Array
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.verify import limits
from normfold.verify.inputs import probes, thresholds
from normfold.verify.inputs.probes import Probes
from normfold.verify.inputs.thresholds import Threshold
from normfold.verify.measure.formats import Format
from normfold.verify.pair.side import Segment, Stretch
from normfold.verify.pair.sides import Sides

_ELEMENTWISE = Trait.ARITHMETIC | Trait.COMPARISON | Trait.LAYOUT | Trait.CAST
_PLAIN = table.standard_ops(_ELEMENTWISE) | {"Constant", "Where", "Not", "Neg", "Abs", "Relu"}
_PLAIN |= {"Clip", "Min", "Max", "HardSigmoid", "Sigmoid", "Tanh"}


class LayerInputs:
    """All are under the reference's names."""

    def __init__(self, sides: Sides, segment: Segment, first: Segment) -> None:
        """`first` is the segment itself, or the part of it from which it has grown."""
        self._sides, self._old, self._segment, self._first = sides, sides.old, segment, first
        self._starts = dict(zip(segment.new.starts, segment.partners))
        self._stretches = segment.old, segment.new
        self._thresholds = thresholds.differing(segment)

    @cached_property
    def _on_values(self) -> list[Threshold]:
        """Those that probes can aim at. One on a mask is no reason to make the signals loud."""
        found = (t for t in self._thresholds if not t.is_on_size and not t.half)
        return [item for item in found if item.is_inner or self._reads_signals(item)]

    def _reads_signals(self, item: Threshold) -> bool:
        own, operand = self._segment.old if item.is_old else self._segment.new, item.operand
        read = {operand} if operand in own.starts else own.side.behind([operand], own.starts)[1]
        sources = {name if item.is_old else self._starts.get(name) for name in read}
        return not sources.isdisjoint(self._signals)

    @cached_property
    def real(self) -> Feeds:
        names = (*self._segment.old.starts, *self._segment.partners)
        return {name: self._sides.truth[name] for name in names}

    def of_each_side(self, feeds: Feeds) -> tuple[Feeds, Feeds]:
        old = {name: feeds[name] for name in self._segment.old.starts}
        return old, {n: self._sides.typed(n, feeds[partner]) for n, partner in self._starts.items()}

    @property
    def has_signals(self) -> bool:
        return self._segment.is_lossy or bool(self._signals)

    @cached_property
    def _signals(self) -> list[str]:
        """Those that probes may replace, which is none unless both sides read the same."""
        varying = [name for name in self.real if name in self._old.varying]
        shared = set(self._segment.old.starts).intersection(self._starts.values())
        if not all(name in shared or name in self._old.inputs for name in varying):
            return []
        has_fill = any(map(_has_fill, self._stretches))
        floats = (name for name in varying if tensors.is_float(self.real[name]))
        signals = [name for name in floats if not _is_mask(self.real[name], has_fill)]
        # From an input of its own, one side may compute again what the other is given.
        lone = set(signals) - shared
        return [] if shared.intersection(signals, self._old.reached(lone)) else signals

    def probes(self, pieces: Iterable[StoredModel]) -> list[Feeds]:
        """For a layer that must be exact. The first is plain noise."""
        found = self._probes.noise(pieces) + self._probes.aimed(t.limit for t in self._on_values)
        if self._is_preprocessing():
            old, new = ({t.limit for t in self._on_values if t.is_old == o} for o in (True, False))
            found += self._probes.picked(probes.PIXELS)
            if exact := sorted(old & new):  # An input may hold these very numbers.
                found += self._probes.picked(np.array([*exact, exact[0] - 1, exact[-1] + 1]))
        if _tie_breakers(self._segment.old) != _tie_breakers(self._segment.new):
            found += self._probes.picked(probes.TIES)
        return list(map(self._bounded, found))

    @cached_property
    def _probes(self) -> Probes:
        return Probes(self.real, self._signals, self._sides.settings.seed)

    @cached_property
    def epsilons(self) -> tuple[float, ...]:
        """The reference's and the candidate's."""
        return tuple(map(_largest_epsilon, self._stretches))

    def at_other_constants(self, *, only_epsilon: bool) -> list[tuple[str, str, Feeds]]:
        """For a lossy layer, each with the cause and the figures of what it would show."""
        found: list[tuple[str, str, Feeds]] = []
        if self._on_values and not only_epsilon:
            aimed = self._probes.aimed(item.limit for item in self._on_values)
            found += [("other limits", self._thresholds[0].describe(), feeds) for feeds in aimed]
        old, new = self.epsilons
        least_half = float(np.finfo(np.float16).smallest_subnormal)
        is_rounded = math.isclose(old, new, rel_tol=Format.BFLOAT16.step, abs_tol=least_half)
        scales = [0.0] if old and not new else []
        if not is_rounded and (larger := max(old, new)) > limits.RAISED_EPSILON:
            scales += [math.sqrt(larger), larger]
        if scales:
            how = f"it is {new:.3g} and should be {old:.3g}, which shows on faint inputs"
            found += [("wrong ε", how, feeds) for feeds in self._probes.at_scales(scales)]
        return [(cause, how, self._as_held(self._bounded(feeds))) for cause, how, feeds in found]

    def with_other_branches(self, samples: list[Feeds]) -> list[Feeds]:
        """With the condition of each If flipped in turn."""
        old = self._segment.old
        conditions = {node.input[0] for node in old.nodes if node.op_type == "If"}
        shared = sorted(conditions.intersection(self._segment.partners, old.starts))
        return [own | {name: np.asarray(~self.real[name])} for name in shared for own in samples]

    def described(self, feeds: Feeds) -> str:
        """What was made up of these, for a message."""
        made = ((n, v) for n, v in feeds.items() if v is not self.real[n] and v.size)
        spans = [f"'{name}' from {float(v.min()):.3g} to {float(v.max()):.3g}" for name, v in made]
        return f"with {' and '.join(spans[:2])}" if spans else ""

    def unprobed(self, *, is_probed: bool, is_fixed: bool) -> Iterator[Threshold]:
        """The thresholds that may hide a difference here, and that no probe was aimed at."""
        for item in self._thresholds:
            if is_fixed and (item.is_old, item.op_type, item.other) == (True, "Clip", None):
                continue  # A quantizer drops the Clip that its range implies.
            side = self._old if item.is_old else self._sides.new
            is_data = item.operand in side.varying and item in self._on_values and not item.is_inner
            if not (is_probed and is_data):
                yield item
        if not self._segment.is_lossy:
            yield from self._closed_gates()

    def _closed_gates(self) -> Iterator[Threshold]:
        """Comparisons that both models share, and that gave the same everywhere on this input."""
        for name in self._segment.old.starts:
            value = self.real[name]
            is_flag = isinstance(value, np.ndarray) and value.dtype.kind == "b"
            if is_flag and name in self._old.varying and (value.all() or not value.any()):
                found = thresholds.among(self._old, self._old.behind([name], ())[0], is_old=True)
                gates = (item for item in found if item.op_type in nodes.COMPARISONS)
                yield from (replace(item, other=item.limit) for item in gates)

    def _bounded(self, feeds: Feeds) -> Feeds:
        """With what a model may rely on: a --range, an op's or a quantizer's bounds, no mean."""
        result, ranges = dict(feeds), self._sides.settings.ranges
        makers = {old: probes.source(own, self._sides.new) for own, old in self._starts.items()}
        for name in self._signals:
            ends = ranges.get(name) or table.of(probes.source(name, self._old)).bounds
            if name in makers and makers[name].op_type == "DequantizeLinear" and feeds[name].size:
                ends = self.real[name].min(), self.real[name].max()
            if ends:
                result[name] = np.asarray(np.clip(feeds[name], *ends), feeds[name].dtype)
            elif axes := probes.centred_axes(name, self._old):
                result[name] = feeds[name] - feeds[name].mean(axes, keepdims=True)
        return result

    def _as_held(self, feeds: Feeds) -> Feeds:
        """Rounded as the candidate holds them, so that both sides get the same numbers."""
        return feeds | {
            old: self._sides.typed(own, feeds[old]).astype(feeds[old].dtype)
            for own, old in self._starts.items()
            if old in self._signals
        }

    def _is_preprocessing(self) -> bool:
        """Whether it begins by only shifting, scaling and cutting the model's float32 inputs."""
        read = set(self._first.old.starts).intersection(self._signals)
        kinds = {node.op_type for node in self._first.old.nodes + self._first.new.nodes}
        is_all_float32 = all(self.real[name].dtype == np.float32 for name in self._signals)
        return bool(read) and read <= self._old.inputs and is_all_float32 and kinds <= _PLAIN


def _largest_epsilon(own: Stretch) -> float:
    """A trained shift can be as small as one. The sum that a Skip norm gives has none."""
    used = {own.end, *(name for index in own.indices for name in own.side.reads[index])}
    acting = (index for index, node in zip(own.indices, own.nodes) if node.output[0] in used)
    small = (index for index in acting if epsilons.among(own.side, [index]))
    guards = (index for index in small if epsilons.may_guard(own.side, index))
    return max(epsilons.among(own.side, guards), default=0)


def _has_fill(own: Stretch) -> bool:
    numbers = (own.side.number(name) for index in own.indices for name in own.side.reads[index])
    return any(number < -MASKED for number in filter(None, numbers))


def _tie_breakers(own: Stretch) -> Counter[tuple[str, bool]]:
    """Each with whether it takes the last of equals."""
    return Counter(
        (node.op_type, any(a.name == "select_last_index" and a.i for a in node.attribute))
        for node in own.having(Trait.BREAKS_TIES)
        if node.output[0] in own.side.varying
    )


def _is_mask(array: Array, is_near_a_fill: bool) -> bool:
    values = array.reshape(-1)[:: max(1, array.size // probes.POOL)]
    if not array.any():
        return is_near_a_fill
    has_fill = values.min() < -MASKED < -values.max()
    return bool(has_fill or (tensors.looks_exact(values) and values.any()))
