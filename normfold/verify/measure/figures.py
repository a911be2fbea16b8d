"""What a conversion costs each output: signal-to-noise, cosine, top-1 and KL divergence."""

import math
from collections.abc import Iterable
from functools import cache, cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from normfold.graph.dataflow import Dataflow, flattened
from normfold.inputs import roles
from normfold.inputs.generate import Sample
from normfold.io import tensors
from normfold.io.tensors import Array
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.records import Fidelity
from normfold.verify import limits
from normfold.verify.measure import metrics, noise
from normfold.verify.measure.excuses import Excuses, in_order
from normfold.verify.measure.metrics import Gap
from normfold.verify.measure.noise import dot
from normfold.verify.pair.side import Models

_FEWEST_TO_CENTRE = 3  # Two numbers less their mean always have a cosine of 1 or -1.


class _Sums(NamedTuple):
    """Those of several inputs add up. The product and the energies are taken after centring."""

    same: float = 0
    ranked: float = 0
    signal: float = 0
    noise: float = 0
    product: float = 0
    old_energy: float = 0
    new_energy: float = 0
    divergence: float = 0
    predictions: float = 0

    def figures(self) -> tuple[float | None, ...]:
        energy = math.sqrt(self.old_energy * self.new_energy)
        is_empty = not (self.signal or self.noise or self.ranked)
        return (
            None if is_empty else noise.decibels(self.signal, self.noise),
            (self.product / energy if energy else 0.0) if self.old_energy else None,
            self.same / self.ranked if self.ranked else None,
            self.divergence / self.predictions if self.predictions else None,
        )


class Figures:
    """`actual` holds the candidate's outputs, for each scope in which it has run."""

    def __init__(self, models: Models, samples: list[Sample], excuses: list[Excuses]) -> None:
        self._side, self._samples, self._excuses = models.new, samples, excuses
        self._counted = [models.reference.is_usual(sample.feeds) for sample in samples]
        self.actual: dict[str, list[Feeds]] = {}
        self._sums = cache(self._summed)

    def breakage(self, name: str, expected: Any, actual: Any) -> Gap:
        """What no number format excuses. The number of detections may change, and a duration."""
        is_alike = not isinstance(expected, np.ndarray) or expected.shape == np.shape(actual)
        if not is_alike and (name in self._side.lists or name in self._side.timed):
            is_sound = np.ndim(actual) == np.ndim(expected) and not tensors.has_nan(actual)
            return Gap() if is_sound or not np.size(actual) else metrics.gap(expected, actual)
        fills = noise.fills(expected, actual) if is_alike and tensors.is_float(expected) else None
        actual = actual if fills is None else np.where(fills, expected, actual)
        return found if (found := metrics.gap(expected, actual)).problem else Gap()

    def of(self, scope: str) -> dict[str, Fidelity]:
        """Over all inputs together. A figure is None where it means nothing."""
        runs = list(compress(self._sums(scope), self._counted))
        return {name: self._fidelity(name, sum(run[name] for run in runs)) for name in runs[0]}

    def worst_input(self) -> Feeds:
        runs = ([self._fidelity(*item).snr for item in run.items()] for run in self._sums("output"))
        ratios = [math.inf if snr is None else snr for snr in map(_least, runs)]
        return self._samples[ratios.index(min(ratios))].feeds

    def holds_measurements(self, name: str) -> bool:
        """Classes and detections have no noise to speak of."""
        return name not in self._side.lists and tensors.is_float(self._samples[0].outputs[name])

    def _summed(self, scope: str) -> list[dict[str, Array]]:
        """For each input and output, the sums of all channels and of those in the finest units."""
        runs = []
        for sample, own, actual in zip(self._samples, self._excuses, self.actual[scope]):
            actual = in_order(sample.outputs, actual, self._side.lists)
            runs.append({name: np.zeros((2, len(_Sums()))) for name in sample.outputs})
            for name, expected in sample.outputs.items():
                for old, new in zip(tensors.arrays_in(expected), tensors.arrays_in(actual[name])):
                    if _are_comparable(old, new):
                        hidden, louder = own.padding.where(old), noise.louder_channels(old)
                        is_logits = old.shape[1:][-1:] in self._vocabularies
                        runs[-1][name][0] += _sums(old, new, hidden, is_logits=is_logits)
                        if louder is not None:
                            runs[-1][name][1] += _sums(old, new, hidden, louder)
        return runs

    def _fidelity(self, name: str, parts: Any) -> Fidelity:
        """Each figure is that of the channels in which it is worse."""
        snr, cosine, top1, kl = map(_least, zip(*(_Sums(*map(float, p)).figures() for p in parts)))
        top1 = None if name in self._caches else top1
        return Fidelity(name, self._side.provider, snr, cosine, top1, kl)

    @cached_property
    def _vocabularies(self) -> list[tuple[int]]:
        """The rows of the tables that inputs index, which logits have as columns."""
        flow = Dataflow(flattened(self._side.model), self._side.inputs)
        ids = (
            name for name, value in self._samples[0].feeds.items() if not tensors.is_float(value)
        )
        rows = (roles.use_of(name, flow).rows for name in ids)
        return [(count,) for count in rows if count >= limits.MANY_NUMBERS]

    @cached_property
    def _caches(self) -> set[str]:
        """The outputs that hold a state for the next call, and no classes."""
        flow, outputs = self._side, self._samples[0].outputs
        heavy = (n.output[0] for n in flow.nodes if Trait.LINEAR | Trait.ATTENTION in table.of(n))
        read_on = {name for index in flow.behind(heavy, ())[0] for name in flow.reads[index]}

        def is_cache(output: str) -> bool:
            sources = flow.lineage(output, Trait.PICKS | Trait.CAST)
            if Trait.ATTENTION | Trait.RECURRENT in table.of(maker := flow.maker(sources[-1])):
                return sources[-1] in maker.output[1:]
            return np.ndim(outputs[output]) > 3 and not read_on.isdisjoint(sources)

        return set(filter(is_cache, filter(self.holds_measurements, outputs)))


def sums_of(expected: Any, actual: Any, *, is_logits: bool) -> Array:
    """Of one output in one run. Those of several runs add up."""
    total = np.zeros(len(_Sums()))
    for old, new in zip(tensors.arrays_in(expected), tensors.arrays_in(actual)):
        if _are_comparable(old, new):
            total += _sums(old, new, None, is_logits=is_logits)
    return total


def of_sums(name: str, provider: str, *sums: Array) -> Fidelity:
    return Fidelity(name, provider, *_Sums(*map(float, np.sum(sums, 0))).figures())


def _are_comparable(old: Array, new: Array) -> bool:
    return old.shape == new.shape and old.size > 0 and old.dtype.kind in "fiub"


def _least(figures: Iterable[float | None]) -> float | None:
    return min((figure for figure in figures if figure is not None), default=None)


def _sums(
    old: Array,
    new: Array,
    hidden: Array | None,
    louder: Array | None = None,
    *,
    is_logits: bool = False,
) -> _Sums:
    """A row of classes is the channels of an image, and otherwise the last axis."""
    is_image = (old.ndim > 3 and old.shape[1] <= old.shape[-1]) or old.shape[2:] == (1, 1)
    axis = 1 if is_image and hidden is None else -1
    width = old.shape[axis] if old.ndim > 1 else 1
    old, new = (_rows(array, axis, width) for array in (old, new))
    counts = np.ones((len(old), 1), bool)
    for ignored in (hidden, louder):
        counts = counts if ignored is None else counts & ~_rows(ignored, axis, width)
    if not (kept := counts.any(1)).all():
        old, new, counts = old[kept], new[kept], counts[kept]
    a, b = old.astype(np.float64), new.astype(np.float64)
    if old.dtype.kind != "f":
        same = old == new
    else:
        firsts = (np.argmax(r if counts.all() else np.where(counts, r, -np.inf), 1) for r in (a, b))
        same = np.equal(*firsts) if width > 1 else np.empty(0)
    divergence = (_divergence(a, b), len(a)) if is_logits and old.dtype.kind == "f" else (0, 0)
    if (fills := noise.fills(old, new)) is not None:
        counts = counts & ~fills
    counts = np.broadcast_to(counts, a.shape)
    with np.errstate(all="ignore"):
        a[~counts] = b[~counts] = 0
        signal, lost = dot(a), dot(b - a)
        a, b = _centred(a, counts), _centred(b, counts)
        return _Sums(same.sum(), same.size, signal, lost, dot(a, b), dot(a), dot(b), *divergence)


def _divergence(old: Array, new: Array) -> float:
    """KL(softmax(old) ‖ softmax(new)), summed over the rows."""
    with np.errstate(all="ignore"):
        old, new = (rows - rows.max(1, keepdims=True) for rows in (old, new))
        weights = np.exp(old)
        total, own = weights.sum(1), np.exp(new).sum(1)
        apart = np.einsum("ij,ij->i", weights, np.where(weights > 0, old - new, 0))
        return float(np.maximum(apart / total + np.log(own / total), 0).sum())


def _rows(array: Array, axis: int, width: int) -> Array:
    return np.moveaxis(np.atleast_1d(array), axis, -1).reshape(-1, width)


def _centred(rows: Array, counts: Array) -> Array:
    """A shift that all classes share changes no decision, and would flatter the cosine."""
    axis = 1 if rows.shape[1] >= _FEWEST_TO_CENTRE else None
    mean = rows.sum(axis, keepdims=True) / np.maximum(counts.sum(axis, keepdims=True), 1)
    return np.asarray(np.subtract(rows, mean, out=rows, where=counts))
