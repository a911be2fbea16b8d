"""Aim whole inputs at a difference that no input has exercised.

That ends in a witness, in agreement with the difference exercised or out of the reference's reach,
or in "could not tell".
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from normfold.errors import Crash, OutOfMemory, RunError
from normfold.inputs import files, generate
from normfold.inputs.generate import Generator, Sample
from normfold.inputs.samples import Samples, made_up
from normfold.inputs.sizes import Implied
from normfold.io import tensors
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.records import Comparison, Verdict
from normfold.verify import limits
from normfold.verify.inputs import unusual
from normfold.verify.inputs.thresholds import Threshold
from normfold.verify.measure import metrics, padding
from normfold.verify.outcome import Outcome
from normfold.verify.pair.side import Models

_LOW, _HIGH = range(2)  # The ends of a span.
_FIRST_LONG = 256  # From here lengths double, so that the reference's own limit is met cheaply.


class _Unexercised(Exception):
    """Why no input reached a threshold."""


class _Size(NamedTuple):
    """Of a whole input, as `Generator.sized` takes it."""

    batch: int
    length: int
    at_once: bool = False


@dataclass
class Search:
    """`judge` compares the models on one sample that the reference accepts."""

    models: Models
    samples: Samples
    implied: Implied
    judge: Callable[[Sample], Outcome]
    tried: set[_Size] = field(default_factory=set)

    def run(self, thresholds: list[Threshold], read_inputs: set[str]) -> Outcome:
        feeds, doubts = self.samples.feeds[0], Outcome()
        for name, value, how in unusual.changes(self.models, feeds, read_inputs, self.budget):
            with suppress(RunError):
                if found := self.witness(feeds | {name: value}, f"where {how}"):
                    return found
        # Every layer of a model may repeat one difference.
        kinds = {
            (t.is_old, t.op_type, t.limit, t.is_on_size, t.op_type == "Cast" and t.operand): t
            for t in reversed(thresholds)
        }
        for threshold in sorted(kinds.values(), key=lambda item: abs(item.limit)):
            aim = _Aim(self, threshold)
            try:
                if found := aim.run():
                    return found
            except _Unexercised as why:
                detail = f"no input exercised that {threshold.describe()}: {why}"
                doubts.add(aim.finding(Verdict.INCONCLUSIVE, detail))
        return doubts

    def witness(self, feeds: Feeds, why: str, known: Outcome | None = None) -> Outcome | None:
        """Raises `RunError` if the reference does not take the input."""
        with self.models.reference.open(budget=self.budget) as running:
            outputs = running.run(feeds)
        if tensors.has_nan(list(outputs.values())):
            return None
        found = known or self.judge(Sample(feeds, outputs))
        shown, failed = f"the model's inputs are {files.described(feeds)}", []
        for item in (item for item in found.comparisons if item.verdict is Verdict.DIFFER):
            detail = metrics.joined(why, item.detail, "" if item.scope == "output" else shown)
            failed.append(replace(item, detail=detail))
        return replace(found, comparisons=failed, notes=[], feeds=feeds) if failed else None

    @cached_property
    def budget(self) -> int:
        return generate.ACTIVATION_BUDGET + self.models.old.model.size()

    @cached_property
    def generator(self) -> Generator:
        found = self.samples.generator or made_up(self.models.old.runner, self.implied, 1).generator
        assert found is not None
        return found


class _Aim:
    """The search for inputs on both sides of one threshold."""

    def __init__(self, search: Search, threshold: Threshold) -> None:
        self._search, self._threshold, self._feeds = search, threshold, search.samples.feeds[0]
        self._side = side = search.models.old if threshold.is_old else search.models.new
        behind = side.stretch(threshold.operand, ())
        is_signal = threshold.operand in side.varying and not threshold.is_on_size
        # Behind weights, nothing says which input would take it there.
        self._is_deep = is_signal and bool(behind.having(Trait.LINEAR))
        self._sources = behind.starts if is_signal and not self._is_deep else ()

    def run(self) -> Outcome | None:
        threshold, usual = self._threshold, self._search.samples.feeds
        is_moved = threshold.other not in (None, threshold.limit)
        for feeds in self._with_values():
            with suppress(RunError):
                if found := self._witness(feeds):
                    return found
        if threshold.op_type == "Equal":  # Only the number itself exercises it.
            return None
        if threshold.is_inner:  # Its operand cannot be watched, so a count is taken for a length.
            length = int(abs(threshold.limit)) + 2
            is_count = threshold.limit.is_integer() and threshold.other is not None
            with suppress(RunError):
                if is_count and length > self._search.generator.length:
                    return self._at_size(_Size(1, length))
            return None
        try:
            lows, highs = zip(*map(self._span, usual))
            if min(lows) < threshold.goal < max(highs):
                return next(filter(None, map(self._witness, usual if threshold.half else ())), None)
            sizes = [] if self._is_deep else self._sizes_past()
        except RunError as error:
            if not is_moved:  # The reference takes no other sizes.
                return None
            raise _Unexercised(f"no other sizes could be tried, as {error}") from None
        if is_moved and self._is_deep:
            seen = f"{min(lows):.3g} to {max(highs):.3g}"
            raise _Unexercised(f"its input stayed within {seen}; try other --inputs")
        return next(filter(None, map(self._at_size, sizes)), None)

    def finding(self, verdict: Verdict, detail: str) -> Outcome:
        place, provider = self._threshold.place, self._search.models.new.provider
        return Outcome([Comparison("layer", place, provider, verdict, detail=detail)])

    def _witness(self, feeds: Feeds) -> Outcome | None:
        """No ratio shows it if a Cast to half precision makes different counts the same."""
        threshold, merged = self._threshold, None
        if threshold.half is not None and not threshold.is_inner:
            values = np.unique(self._side.value(threshold.operand, feeds)).astype(np.float64)
            counts = values[(values == np.rint(values)) & (values > -tensors.MASKED)]
            with np.errstate(over="ignore"):
                kept = np.unique(counts.astype(ir.DataType(threshold.half).numpy()).astype(float))
            if len(kept) == len(counts):
                return None
            detail = f"half precision leaves {len(kept)} of its {len(counts)} different counts"
            merged = self.finding(Verdict.DIFFER, detail)
        return self._search.witness(feeds, threshold.describe(), merged)

    def _with_values(self) -> Iterator[Feeds]:
        """One input at a time, with numbers on both sides of the limit, within any --range."""
        limit, other = self._threshold.limit, self._threshold.other
        between = limit if other is None else (limit + other) / 2
        # Ids are not negative, unless a model is ready for that.
        is_ready = limit < 0 or (limit == 0 and self._threshold.op_type != "Equal")
        for name in sorted({*self._sources} - {*padding.mask_inputs(self._side, self._feeds)}):
            like = self._feeds[name]
            if not isinstance(like, np.ndarray) or like.dtype.kind not in "fiu":
                continue
            is_float = like.dtype.kind == "f"
            numbers = [between, limit, limit + 1, limit - 1]
            numbers += [2 * limit, limit / 2] if is_float else []
            held = np.finfo(like.dtype) if is_float else np.iinfo(like.dtype)
            least = held.min if is_float or is_ready or like.min(initial=0) < 0 else 0
            low, high = self._side.settings.ranges.get(name, (float(least), float(held.max)))
            is_aimed = np.resize([True, False], like.shape)
            for own in (numbers, [limit]):  # Past the limit may be past a table too.
                values = np.resize(np.clip(own, low, high).repeat(2), like.shape).astype(like.dtype)
                yield self._feeds | {name: np.where(is_aimed, values, like)}

    def _span(self, feeds: Feeds) -> tuple[float, float]:
        value = self._side.value(self._threshold.operand, feeds)
        if self._threshold.is_on_size:
            axes = [axis for axis in self._threshold.axes if -value.ndim <= axis < value.ndim]
            return 0, max((value.shape[axis] for axis in axes), default=0)
        finite = value[np.isfinite(value)] if value.dtype.kind in "fiu" else np.empty(0)
        return (float(finite.min()), float(finite.max())) if finite.size else (0, 0)

    def _sizes_past(self) -> list[_Size]:
        """Those at which the operand passes the limit, if it grows with the batch or a length."""
        generator = self._search.generator
        usual = _Size(1, generator.length)
        first = self._span(generator.sized(*usual))
        longer, larger = self._grown(usual, first, "length"), self._grown(usual, first, "batch")
        if not longer and generator.has_past:
            # An op that is given only what is new may count the past too, which is the cheaper.
            at_once = usual._replace(at_once=True)
            longer = self._grown(at_once, self._span(generator.sized(*at_once)), "length")
            longer = [own._replace(at_once=False) for own in longer] + longer
        return longer + [own for own in larger if own.batch < _FIRST_LONG]

    def _grown(
        self, usual: _Size, first: tuple[float, float], axis: Literal["batch", "length"]
    ) -> list[_Size]:
        """Along that axis, so far that the operand passes the limit. It has the `first` span."""

        def with_size(size: int) -> _Size:
            return usual._replace(batch=size) if axis == "batch" else usual._replace(length=size)

        sized, goal, base = self._search.generator.sized, self._threshold.goal, getattr(usual, axis)
        edge = _HIGH if goal >= first[_HIGH] else _LOW  # The end that must cross the limit.
        distance = goal - first[edge]
        growth = self._span(sized(*with_size(2 * base)))[edge] - first[edge]
        if not growth or (growth > 0) != (distance > 0 or edge == _HIGH):
            return []
        needed = (1 + distance / growth) * base + 2
        return [with_size(math.ceil(needed))] if needed < limits.OUT_OF_REACH else []

    def _at_size(self, size: _Size) -> Outcome | None:
        search, shorter = self._search, _FIRST_LONG
        if size in search.tried:
            return None
        search.tried.add(size)
        try:
            with search.models.reference.open(budget=search.budget) as running:
                while 2 * shorter < size.length:
                    running.run(search.generator.sized(*size._replace(length=shorter)))
                    shorter *= 2
            with suppress(RunError):  # Well past the limit shows more, and strides want it round.
                base = search.generator.length
                return self._with_each_mask(size._replace(length=(size.length // base + 2) * base))
            return self._with_each_mask(size)
        except (OutOfMemory, Crash):
            raise _Unexercised(
                f"that takes a length of {size.length:,}, which needs too much memory; "
                "give such --inputs, or rule it out with --shape"
            ) from None
        except RunError:
            return None

    def _with_each_mask(self, size: _Size) -> Outcome | None:
        """A position that only picks from a mask shows nothing while that is all ones."""
        found = self._witness(self._search.generator.sized(*size))
        if found is None and padding.mask_inputs(self._search.models.old, self._feeds):
            with suppress(RunError):
                return self._witness(self._search.generator.sized(*size, holes=True))
        return found
