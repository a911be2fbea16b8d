"""Run one piece of a model alone, old against new, on the same inputs."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from normfold.errors import RunError
from normfold.graph import nodes
from normfold.io import tensors
from normfold.io.stored_model import StoredModel
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.providers import HOME
from normfold.records import Comparison, Verdict
from normfold.runners import half
from normfold.runners.float64 import in_float64
from normfold.runners.model import ModelRunner
from normfold.runners.rounding import nudged_feeds
from normfold.verify import limits
from normfold.verify.measure import metrics
from normfold.verify.measure.metrics import Gap, gap, judge
from normfold.verify.pair.side import Side

Widening = Callable[[StoredModel], StoredModel]
_AROUND_LINEAR = table.standard_ops(Trait.ARITHMETIC | Trait.LAYOUT | Trait.CAST)
_AROUND_LINEAR |= {"BatchNormalization", "Constant", "Shape", "Expand"}


class Extreme(NamedTuple):
    """An input on which any form of a norm may be inaccurate, and the error always allowed."""

    where: str
    feeds: Feeds
    limit: float


class _Run(NamedTuple):
    """One sample as each piece takes it, and the outputs of each by position."""

    feeds: Feeds
    new_feeds: Feeds
    expected: list[Any]
    actual: list[Any]


def outputs(piece: ModelRunner, samples: list[Feeds], widen: Widening | None = None) -> list[Any]:
    """For each sample, by position. Only the CPU is sure to have a wider type."""
    runner = ModelRunner(piece.runtime, HOME, widen(piece.model)) if widen else piece
    return [list(found.values()) for found in runner.run_piece(samples)]


def compare(
    trials: Iterable["Trial"], subject: Comparison, why: str = ""
) -> tuple[Comparison, Feeds]:
    """By the first that the old piece accepts. Also returns its inputs with the widest gap."""
    for trial in trials:
        try:
            expected = outputs(trial.old, [*trial.samples, *(item.feeds for item in trial.hard)])
        except RunError as error:  # Perhaps it refuses only what was made up.
            why = str(error)
        else:
            return trial.judged(subject, expected)
    return replace(subject, detail=why), {}


@dataclass
class Trial:
    """The old and the new form of a piece, the inputs of each, and the error that they may have."""

    old: ModelRunner
    new: ModelRunner
    samples: list[Feeds]
    new_samples: list[Feeds]
    limit: float
    # The sample that also tests each channel's gain. Real activations cannot: they vary in so
    # few directions that the rounding of the weights looks like a gain. Later ones may be faint.
    noise_at: int | None = None
    hard: Sequence[Extreme] = ()
    tolerance: tuple[float, float] | None = None
    # Takes an expected and an actual output, and clears the differences that do not count.
    excused: Callable[[Any, Any], Any] | None = None

    def judged(self, subject: Comparison, expected: list[Any]) -> tuple[Comparison, Feeds]:
        count, hard = len(self.samples), [item.feeds for item in self.hard]
        usable = [at for at in range(count) if not tensors.has_nan(expected[at])]
        if not usable:
            return replace(subject, detail="the reference gives NaN or infinity"), {}
        try:
            actual = outputs(self.new, self.new_samples + hard)
        except RunError as error:
            return replace(subject, verdict=Verdict.DIFFER, detail=str(error)), self.samples[0]
        runs = list(map(_Run, self.samples + hard, self.new_samples + hard, expected, actual))
        usual = expected[usable[0]]
        found = [(*self._gap(runs[at], at, usual), runs[at].feeds) for at in usable]
        for extreme, run in zip(self.hard, runs[count:]):
            found += self._at_extreme(extreme, run, _peak(usual))
        widest, limit, feeds = max(found, key=lambda item: item[0].error / item[1])
        has_gain = self.limit == limits.FLOAT32_ERROR and self.tolerance is None
        if has_gain and self.noise_at in usable and widest.error <= limit:
            run = runs[self.noise_at or 0]
            if (off := self._gain_gap(run)).error > limits.CHANNEL_GAIN:
                return judge(subject, off, limits.CHANNEL_GAIN), run.feeds
        return judge(subject, widest, limit), feeds

    def _gap(self, run: _Run, at: int, usual: list[Any]) -> tuple[Gap, float]:
        """With its limit. What is past that gets a second look in a wider type."""
        found, limit, is_faint = (
            gap(run.expected, run.actual),
            self.limit,
            at > (self.noise_at or 0),
        )
        if found.error > limit and self.excused:
            run.actual[:] = map(self.excused, run.expected, run.actual)
            found = gap(run.expected, run.actual)
        if found.error > limit > limits.FLOAT32_ERROR:
            with suppress(RunError):
                found = self._without_rounding(run, found, is_faint=is_faint)
        elif found.error > limit:
            found, limit = self._allowing_for_jitter(run, found)
            # On a faint probe 2·Sigmoid(2x) − 1 loses digits that Tanh keeps.
            if found.error > limit and self.noise_at and is_faint and (size := _peak(usual)):
                beside_usual = gap(run.expected, run.actual, (1, size)).error
                if beside_usual * limits.JITTER_FACTOR <= self.limit:
                    with suppress(RunError):
                        found = gap(*self._widened(run, in_float64))
        if self.tolerance is not None:
            limit = max(limit, metrics.as_share(self.tolerance, run.expected))
        return found, limit

    def _widened(self, run: _Run, widen: Widening) -> list[Any]:
        return outputs(self.old, [run.feeds], widen) + outputs(self.new, [run.new_feeds], widen)

    def _allowing_for_jitter(self, run: _Run, found: Gap) -> tuple[Gap, float]:
        """Of an old piece that is inaccurate or ill-conditioned."""
        rng = np.random.default_rng(self.old.runtime.settings.seed)
        variants = outputs(self.old, [nudged_feeds(run.feeds, rng) for _ in range(3)])
        with suppress(RunError):  # Some op has no float64 kernel.
            variants += outputs(self.old, [run.feeds], in_float64)
            if (nearer := gap(variants[-1], run.actual)).error < found.error / 2:
                found = replace(nearer, problem="against the reference in float64")
        jitter = limits.JITTER_FACTOR * max(gap(run.expected, own).error for own in variants)
        return found, min(max(self.limit, jitter), self.limit * limits.FAR_MORE)

    def _without_rounding(self, run: _Run, rounded: Gap, *, is_faint: bool) -> Gap:
        """The gap of two half-precision pieces in float32, unless the new one rounds much worse.

        On faint probes the squares of any form in primitives underflow, which is no fault.
        """
        old, new = self._widened(run, half.in_float32)
        old_loss, new_loss = gap(old, run.expected).error, gap(new, run.actual).error
        is_worse = not is_faint and new_loss > limits.CLEARLY_MORE * max(old_loss, self.limit)
        if not is_worse and not math.isinf(new_loss):
            return gap(old, new)
        cause = Side(self.new, run.new_feeds).overflow(run.new_feeds)
        return replace(rounded, problem=f"the candidate {cause}") if cause else rounded

    def _at_extreme(
        self, extreme: Extreme, run: _Run, size: float
    ) -> Iterator[tuple[Gap, float, Feeds]]:
        """Both forms may be inaccurate here, so each is measured against the old one in float64."""
        units = (1, size) if size else None  # A flat input gives zeros, which have no size.
        if gap(run.expected, run.actual, units).error > extreme.limit:
            (truth,) = outputs(self.old, [run.feeds], in_float64)
            limit = max(extreme.limit, limits.JITTER_FACTOR * gap(truth, run.expected, units).error)
            if (found := gap(truth, run.actual, units)).error > limit:
                yield replace(found, problem=f"{extreme.where}, against float64"), limit, run.feeds

    def _gain_gap(self, run: _Run) -> Gap:
        """Of a piece that is one linear layer with its scales and shifts, and nothing else."""
        kinds = {node.op_type for node in self.old.model.proto.graph.node}
        (old,), (new,), linear = run.expected, run.actual, kinds & nodes.LINEAR_OPS
        if not linear or not kinds - linear <= _AROUND_LINEAR or np.ndim(old) < 2 or not old.size:
            return Gap()
        channel, gain = metrics.gain_error(old, new, -1 if linear == {"MatMul"} else 1)
        return Gap(gain, gap(old, new).worst, f"the gain of channel {channel} is off")


def _peak(arrays: list[Any]) -> float:
    return max(float(np.abs(array).max(initial=0)) for array in arrays)
