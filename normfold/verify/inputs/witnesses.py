"""Aim whole inputs at a difference that no input has exercised.

That ends in a witness, in agreement with the difference exercised or out of the reference's reach,
or in "could not tell".
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from normfold.errors import Crash, OutOfMemory, RunError
from normfold.graph.dataflow import Dataflow
from normfold.inputs import files, generate
from normfold.inputs.generate import Generator, Sample
from normfold.inputs.samples import Samples, made_up
from normfold.inputs.sizes import Implied
from normfold.io import tensors
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.records import Comparison, Verdict
from normfold.runners import stepwise
from normfold.verify import limits
from normfold.verify.inputs import unusual
from normfold.verify.inputs.thresholds import Threshold
from normfold.verify.measure import metrics, padding
from normfold.verify.outcome import Outcome
from normfold.verify.pair.side import Models

Span = tuple[float, float]
_FIRST_LONG = 256  # From here lengths double, so that the reference's own limit is met cheaply.


class Search:
    """`judge` compares the models on one sample that the reference accepts."""

    def __init__(
        self, models: Models, samples: Samples, implied: Implied, judge: Callable[[Sample], Outcome]
    ) -> None:
        self._old, self._new, self._settings = models.old, models.new, models.old.settings
        self._reference, self._candidate = models.old.runner, models.candidate
        self._samples, self._implied, self._judge = samples, implied, judge
        self._feeds = samples.feeds[0]
        self._budget = generate.ACTIVATION_BUDGET + self._old.model.size()

    def run(self, thresholds: list[Threshold], read_inputs: set[str]) -> Outcome:
        """`read_inputs` are those of the model's inputs that the differing nodes read."""
        doubts = []
        free = sorted(read_inputs - self._settings.ranges.keys())
        for feeds, why in (
            *self._other_masks(free),
            *self._past_guards(),
            *unusual.other_integers(self._old, free, self._feeds),
            *unusual.with_other_weights(self._old, self._new, self._feeds),
        ):
            with suppress(RunError):
                if found := self._witness(feeds, why):
                    return found
        # Every layer of a model may repeat one difference.
        kinds = {
            (t.is_old, t.op_type, t.limit, t.is_on_size, t.operand * (t.op_type == "Cast")): t
            for t in reversed(thresholds)
        }
        tried: set[tuple[int, int]] = set()
        for threshold in sorted(kinds.values(), key=lambda item: abs(item.limit)):
            try:
                if found := self._aim(threshold, tried):
                    return found
            except _Unexercised as why:
                detail = f"no input exercised that {threshold.describe()}: {why}"
                subject = Comparison(
                    "layer", threshold.place, self._candidate.provider, Verdict.INCONCLUSIVE
                )
                doubts.append(replace(subject, detail=detail))
        return Outcome(doubts)

    def _witness(self, feeds: Feeds, aim: Threshold | str) -> Outcome | None:
        """Raises `RunError` if the reference does not take the input."""
        why, merged = (
            (aim, None) if isinstance(aim, str) else (aim.describe(), self._merged(aim, feeds))
        )
        if merged is not None and not merged.comparisons:
            return None
        with self._reference.open(budget=self._budget) as running:
            outputs = running.run(feeds)
        if tensors.has_nan(list(outputs.values())):
            return None
        found = merged or self._judge(Sample(feeds, outputs))
        failed = [item for item in found.comparisons if item.verdict is Verdict.DIFFER]
        for item in failed:
            shown = (
                "" if item.scope == "output" else f"the model's inputs are {files.described(feeds)}"
            )
            item.detail = metrics.joined(why, item.detail, shown)
        return replace(found, comparisons=failed, notes=[], feeds=feeds) if failed else None

    def _merged(self, threshold: Threshold, feeds: Feeds) -> Outcome | None:
        """For a Cast of counts to half precision, whether it makes different ones the same.

        No ratio of signal to noise shows that.
        """
        if threshold.half is None or threshold.is_inner:
            return None
        values = np.unique(self._operand(threshold, feeds)).astype(np.float64)
        counts = values[(values == np.rint(values)) & (values > -tensors.MASKED)]
        with np.errstate(over="ignore"):
            kept = np.unique(counts.astype(ir.DataType(threshold.half).numpy()).astype(np.float64))
        detail = f"half precision leaves {len(kept)} of its {len(counts)} different counts"
        found = Comparison(
            "layer", threshold.place, self._candidate.provider, Verdict.DIFFER, detail=detail
        )
        return Outcome([found] * (len(kept) < len(counts)))

    def _other_masks(self, names: list[str]) -> Iterator[tuple[Feeds, str]]:
        """Made-up masks have these layouts already."""
        if self._settings.inputs is None:
            return
        for name in padding.mask_inputs(self._old, self._feeds):
            if name in names:
                shape, dtype = self._feeds[name].shape, self._feeds[name].dtype
                for number, layout in ((2, "pads on the left"), (3, "has holes")):
                    why = f"where '{name}' {layout}, which --range {name}:1,1 rules out"
                    yield self._feeds | {name: generate.mask(shape, number).astype(dtype)}, why

    def _past_guards(self) -> list[tuple[Feeds, str]]:
        """The unusual inputs on which the candidate gives NaN or infinity."""
        ranges = self._settings.ranges
        tries = list(unusual.against_guards(self._old, self._new, self._feeds, ranges))
        found: list[tuple[Feeds, str]] = []
        if not tries:
            return found
        with suppress(RunError), self._candidate.open(budget=self._budget) as running:
            for feeds, why in tries:
                outputs = tensors.arrays_in([*running.run(feeds).values()])
                if not all(
                    np.isfinite(array).all() for array in outputs if tensors.is_float(array)
                ):
                    found.append((feeds, why))
        return found

    def _aim(self, threshold: Threshold, tried: set[tuple[int, int]]) -> Outcome | None:
        for feeds in self._with_values_at(threshold):
            with suppress(RunError):
                if found := self._witness(feeds, threshold):
                    return found
        if threshold.op_type == "Equal":  # Only the number itself exercises it.
            return None
        if threshold.is_inner:
            return self._past_an_inner(threshold, tried)
        try:
            spans = [self._span(threshold, feeds) for feeds in self._samples.feeds]
            seen = min(low for low, _ in spans), max(high for _, high in spans)
            if seen[0] < _limit(threshold) < seen[1]:
                merged = (
                    self._witness(f, threshold) for f in self._samples.feeds if threshold.half
                )
                return next(filter(None, merged), None)
            sizes = list(self._sizes_past(threshold))
        except RunError as error:
            if threshold.other in (None, threshold.limit):  # The reference takes no other sizes.
                return None
            raise _Unexercised(f"no other sizes could be tried, as {error}") from None
        for batch, length in sizes:
            if (batch, length) not in tried:
                tried.add((batch, length))
                if found := self._at_size(threshold, batch, length):
                    return found
        is_moved = threshold.other not in (None, threshold.limit) and not threshold.is_on_size
        if is_moved and self._is_deep(threshold):
            raise _Unexercised(
                f"its input stayed within {seen[0]:.3g} to {seen[1]:.3g}; try other --inputs"
            )
        return None

    def _past_an_inner(self, threshold: Threshold, tried: set[tuple[int, int]]) -> Outcome | None:
        """Its operand cannot be watched, so a count is taken for a length."""
        length = int(abs(threshold.limit)) + 2
        is_count = threshold.limit.is_integer() and threshold.other is not None
        with suppress(RunError):
            if is_count and length > self._generator.length and (1, length) not in tried:
                tried.add((1, length))
                return self._at_size(threshold, 1, length)
        return None

    def _flow(self, threshold: Threshold) -> Dataflow:
        return self._old if threshold.is_old else self._new

    def _is_deep(self, threshold: Threshold) -> bool:
        """Whether weights stand between the model's inputs and the operand."""
        flow = self._flow(threshold)
        behind = (flow.nodes[index] for index in flow.behind([threshold.operand], ())[0])
        is_weighted = any(Trait.LINEAR in table.of(node) for node in behind)
        return is_weighted and threshold.operand in flow.varying

    def _with_values_at(self, threshold: Threshold) -> Iterator[Feeds]:
        """One input at a time, with numbers on both sides of the limit, within any --range."""
        flow = self._flow(threshold)
        if (
            threshold.is_on_size
            or threshold.operand not in flow.varying
            or self._is_deep(threshold)
        ):
            return
        masks = set(padding.mask_inputs(flow, self._feeds))
        for name in sorted(flow.behind([threshold.operand], ())[1] - masks):
            like = self._feeds[name]
            if not isinstance(like, np.ndarray) or like.dtype.kind not in "fiu":
                continue
            limit, is_float = threshold.limit, like.dtype.kind == "f"
            between = (limit + (limit if threshold.other is None else threshold.other)) / 2
            numbers = [between, limit, limit + 1, limit - 1, *[2 * limit, limit / 2] * is_float]
            held = np.finfo(like.dtype) if is_float else np.iinfo(like.dtype)
            # Ids are not negative, unless a model is ready for that.
            is_ready = limit < 0 or (limit == 0 and threshold.op_type != "Equal")
            least = held.min if is_float or is_ready or like.min(initial=0) < 0 else 0
            low, high = self._settings.ranges.get(name, (float(least), float(held.max)))
            for own in (numbers, numbers[1:2]):  # Past the limit may be past a table too.
                values = np.resize(np.clip(own, low, high), like.shape).astype(like.dtype)
                is_aimed = np.resize([True, False], like.shape)
                yield self._feeds | {name: np.where(is_aimed, values, like)}

    def _operand(self, threshold: Threshold, feeds: Feeds) -> tensors.Array:
        runner = self._reference if threshold.is_old else self._candidate
        flow, name = self._flow(threshold), threshold.operand
        traced = stepwise.trace(runner.runtime, runner.provider, flow, feeds, {name})
        return np.asarray(next(found[name] for found in traced if name in found))

    def _span(self, threshold: Threshold, feeds: Feeds) -> Span:
        value = self._operand(threshold, feeds)
        if threshold.is_on_size:
            axes = [axis for axis in threshold.axes if -value.ndim <= axis < value.ndim]
            return 0, max((value.shape[axis] for axis in axes), default=0)
        finite = value[np.isfinite(value)] if value.dtype.kind in "fiu" else np.empty(0)
        return (float(finite.min()), float(finite.max())) if finite.size else (0, 0)

    @cached_property
    def _generator(self) -> Generator:
        found = self._samples.generator or made_up(self._reference, self._implied, 1).generator
        assert found is not None
        return found

    def _sizes_past(self, threshold: Threshold) -> Iterator[tuple[int, int]]:
        """The batch and the length at which the operand passes the limit, if it grows with one."""
        if not threshold.is_on_size and self._is_deep(threshold):
            return
        base, limit = self._generator.length, _limit(threshold)
        first = self._span(threshold, self._generator.sized(1, base))
        for batch, length in ((1, 2 * base), (2, base)):
            second = self._span(threshold, self._generator.sized(batch, length))
            end = int(limit >= first[1])
            growth = second[end] - first[end]
            if growth * (limit - first[end] or end - 0.5) > 0:
                needed = (1 + (limit - first[end]) / growth) * (1 if batch > 1 else base) + 2
                if needed < (_FIRST_LONG if batch > 1 else limits.OUT_OF_REACH):
                    yield (math.ceil(needed), base) if batch > 1 else (1, math.ceil(needed))

    def _at_size(self, threshold: Threshold, batch: int, length: int) -> Outcome | None:
        base, shorter = self._generator.length, _FIRST_LONG
        try:
            with self._reference.open(budget=self._budget) as running:
                while 2 * shorter < length:
                    running.run(self._generator.sized(batch, shorter))
                    shorter *= 2
            with suppress(RunError):  # Well past the limit shows more, and strides want it round.
                return self._with_each_mask(threshold, batch, (length // base + 2) * base)
            return self._with_each_mask(threshold, batch, length)
        except (OutOfMemory, Crash):
            raise _Unexercised(
                f"that takes a length of {length:,}, which needs too much memory; "
                "give such --inputs, or rule it out with --shape"
            ) from None
        except RunError:
            return None

    def _with_each_mask(self, threshold: Threshold, batch: int, length: int) -> Outcome | None:
        """A position that only picks from a mask shows nothing while that is all ones."""
        found = self._witness(self._generator.sized(batch, length), threshold)
        if found is None and any(padding.mask_inputs(self._old, self._feeds)):
            with suppress(RunError):
                holed = self._generator.sized(batch, length, holes=True)
                return self._witness(holed, threshold)
        return found


class _Unexercised(Exception):
    """Why no input reached a threshold."""


def _limit(threshold: Threshold) -> float:
    if threshold.op_type == "NonMaxSuppression" and threshold.is_on_size:
        return max(limits.SMALL_COUNT * threshold.limit, limits.BOXES)
    return abs(threshold.limit) if threshold.is_on_size else threshold.limit
