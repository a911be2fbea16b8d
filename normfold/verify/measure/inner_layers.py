"""Judge the layers inside a lossy segment, whose results a tool has changed on purpose.

Those that write to a scaled or centred stream have no partner, and the stream drowns their faults.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from normfold.errors import RunError
from normfold.io import tensors
from normfold.io.tensors import Array
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.verify import limits
from normfold.verify.measure import noise
from normfold.verify.measure.alone import Finding, of_layer
from normfold.verify.measure.losses import Losses
from normfold.verify.pair.side import Segment, Stretch
from normfold.verify.pair.sides import Sides
from normfold.verify.pair.walk import Walk


class _UpToChanges(Losses):
    """A result may differ by a power of two, and by a shift of each row and of each column."""

    def comparable(self, name: str, expected: Array, actual: Any) -> Any:
        factor, error = self.fit(expected, actual)
        return expected + error / factor

    def fit(self, expected: Array, actual: Array) -> tuple[float, Array]:
        """The power of two, and the error that is left, in the candidate's units."""
        padded = self._sides.padding.where(expected)
        old, new = (_unshifted(a.reshape(expected.shape), padded) for a in (expected, actual))
        gain = np.divide(noise.dot(old, new), noise.dot(old))
        factor = float(2 ** np.rint(np.log2(gain)))
        return factor, new - factor * old


class InnerLayers:
    """Each is judged in the first segment that holds it."""

    def __init__(self, sides: Sides, losses: Losses) -> None:
        self._sides, self._losses = sides, losses
        self._up_to_changes = _UpToChanges(sides, permitted=losses.is_permitted)
        self._sound: set[Segment] = set()

    def first_fault(self, found: list[Finding], walk: Walk) -> Finding | None:
        """None behind a failing segment, whose end may have the wrong partner."""
        seen = set[str]()
        for item in found:
            names = [name for name in _unpaired_layers(item, walk) if name not in seen]
            seen.update(names)
            # Further on in a long segment, each has the noise of all before it.
            for name in () if item.segment in self._sound else names[: limits.SMALL_COUNT]:
                # If it cannot be run or fitted, the segment's own verdict stands.
                with suppress(RunError), np.errstate(all="ignore"):
                    if fault := self._fault(name, item, walk):
                        return fault
            self._sound.add(item.segment)
            if not item.agrees:
                break
        return None

    def _fault(self, name: str, whole: Finding, walk: Walk) -> Finding | None:
        value = walk.value(name)
        if not _has_rows(value) or not (partner := self._likeliest(name, value, whole, walk)):
            return None
        own = walk.cuts.between(name, partner)
        if self._up_to_changes.at_a_glance(own, value).passes:
            return None
        feeds = {start: walk.value(start) for start in own.new.starts}
        if (layer := self._up_to_changes.layer(own, feeds)).passes:
            return None
        # After any other change on purpose, the whole would do worse with the reference's layer.
        rest = self._sides.new.stretch(whole.segment.new.end, {*walk.cuts.partner, name})
        mended = {start: walk.value(start) for start in rest.starts}
        mended[name] = self._mended(own, feeds, value)
        better = of_layer(self._losses.at_a_glance(whole.segment, rest.run(mended)))
        is_the_cause = better.error**2 < (1 - limits.EXPLAINED) * whole.error**2
        return of_layer(layer) if is_the_cause else None

    def _mended(self, own: Segment, feeds: Feeds, value: Array) -> Array:
        """The reference's result, with the candidate's factor, bias and means of rows."""
        truth = self._sides.truth
        expected, old_feeds = truth[own.old.end], {name: truth[name] for name in own.old.starts}
        factor, _ = self._up_to_changes.fit(expected, value)
        unbiased = (expected - _on_zeros(own.old, old_feeds)).reshape(value.shape)
        error = value - _on_zeros(own.new, feeds) - factor * unbiased
        return np.asarray(value - error + error.mean(-1, keepdims=True), value.dtype)

    def _likeliest(self, name: str, value: Array, whole: Finding, walk: Walk) -> str | None:
        """Of the reference's tensors that follow what it is made from, if one is close."""
        old, truth, partner = self._sides.old, self._sides.truth, walk.cuts.partner
        starts = self._sides.new.stretch(name, partner).starts
        sources = sorted(old.varying.intersection(map(partner.get, starts)), key=truth.position)
        end = truth.position(whole.segment.old.end)
        near = old.reached(sources[-1:], lambda _, n: n in old.varying and truth.position(n) <= end)
        errors = {
            other: noise.dot(self._up_to_changes.fit(truth[other], value)[1])
            for other in islice(near, limits.REACH)
            if _has_rows(truth[other]) and _as_rows(truth[other]).shape == _as_rows(value).shape
        }
        signal = noise.dot(_unshifted(value, None))
        close = [n for n, e in errors.items() if noise.decibels(signal, e) >= limits.CLOSE_DB]
        return min(close, key=errors.__getitem__) if close and signal else None


def _unpaired_layers(item: Finding, walk: Walk) -> Iterator[str]:
    """The results of those with a weight, if the segment loses anything."""
    new = item.segment.new
    for node in new.having(Trait.LINEAR) if item.layer and item.error else ():
        name, has_weight = node.output[0], node.input[1] not in new.side.dynamic
        if has_weight and name in walk and name not in walk.cuts.partner:
            yield name


def _has_rows(value: Any) -> bool:
    return tensors.is_float(value) and value.size > 0 and value.ndim > 1


def _as_rows(values: Array) -> Array:
    return values.reshape(-1, values.shape[-1])


def _unshifted(values: Array, padded: Array | None) -> Array:
    """Without the means of its rows and of its columns. Padding is 0."""
    rows = _as_rows(values).astype(np.float64)
    read = slice(None) if padded is None else ~_as_rows(padded).all(1)
    centred = rows[read] - rows[read].mean(1, keepdims=True)
    rows[:] = 0
    rows[read] = centred - centred.mean(0)
    return rows.reshape(values.shape)


def _on_zeros(own: Stretch, feeds: Feeds) -> Array:
    """Its bias. The means of its columns would hold a part of the fault too."""
    signals = (name for name in feeds if name in own.side.varying and tensors.is_float(feeds[name]))
    zeros = {name: np.zeros_like(feeds[name]) for name in signals}
    return np.asarray(own.run(feeds | zeros), np.float64)
