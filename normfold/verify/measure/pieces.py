"""Run one piece of a model alone, old against new, on the same inputs."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from normfold.errors import RunError
from normfold.graph import nodes
from normfold.graph.extract import side_by_side
from normfold.io import tensors
from normfold.io.stored_model import StoredModel
from normfold.options import Feeds
from normfold.providers import HOME
from normfold.records import Comparison, Verdict
from normfold.runners import half
from normfold.runners.float64 import in_float64
from normfold.runners.model import ModelRunner
from normfold.runners.rounding import nudged_feeds
from normfold.verify import limits
from normfold.verify.inputs import probes
from normfold.verify.measure import formats, metrics
from normfold.verify.measure.metrics import Gap, judge
from normfold.verify.pair.side import Side

Pieces: TypeAlias = tuple[ModelRunner, ModelRunner]
"""The old piece and the new one."""

_AROUND_LINEAR = (
    nodes.ARITHMETIC
    | nodes.LAYOUT_OPS
    | nodes.CASTS
    | {"BatchNormalization", "Constant", "Shape", "Expand"}
)


class ReferenceFails(RunError):
    """The old piece does not run on these inputs."""


class Extreme(NamedTuple):
    """An input on which any form of a norm may be inaccurate, and the error always allowed."""

    where: str
    feeds: Feeds
    limit: float


def compare_pieces(
    pieces: Pieces,
    samples: tuple[list[Feeds], list[Feeds]],
    subject: Comparison,
    noise_at: int | None = None,
    hard: Sequence[Extreme] = (),
    *,
    tolerance: tuple[float, float] | None = None,
    blanked: Callable[[Any, Any], Any] | None = None,
) -> tuple[Comparison, Feeds]:
    """Outputs are paired by position. Also returns the old piece's inputs with the widest gap.

    The sample `noise_at` also tests each channel's gain. Real activations cannot: they vary in so
    few directions that the rounding of the weights looks like a gain. `blanked` takes an expected
    and an actual output, and gives the latter without the differences that do not count.
    """
    (old, new), count = pieces, len(samples[0])
    try:
        expected = old.run_piece([*samples[0], *(item.feeds for item in hard)])
    except RunError as error:
        raise ReferenceFails(str(error)) from None
    usable = [
        i for i, outputs in enumerate(expected[:count]) if not tensors.has_nan([*outputs.values()])
    ]
    if not usable:
        detail = "the reference gives NaN or infinity"
        return replace(subject, verdict=Verdict.INCONCLUSIVE, detail=detail), {}
    try:
        actual = new.run_piece([*samples[1], *(item.feeds for item in hard)])
    except RunError as error:
        return replace(subject, verdict=Verdict.DIFFER, detail=str(error)), samples[0][0]
    # A layer is held to the finer of its two forms; a rewrite may be more exact than the old one.
    base = min(formats.limit(p.model) for p in (pieces if subject.scope == "layer" else [old]))
    judged = []
    for index in usable:
        if blanked and _gap(expected[index], actual[index]).error > base:
            outputs = zip(expected[index].values(), actual[index].items())
            actual[index] = {
                name: blanked(old_value, value) for old_value, (name, value) in outputs
            }
        both, feeds = (expected[index], actual[index]), (samples[0][index], samples[1][index])
        gap, limit = _gap(*both), base
        if base < gap.error and base > limits.FLOAT32_ERROR:
            gap = _without_rounding(pieces, feeds, both, base, is_faint=index > (noise_at or 0))
        elif base < gap.error:
            gap, limit = _second_look(old, samples[0][index], both, base)
            if gap.error > limit and subject.scope == "layer" and index > (noise_at or count):
                gap = _if_only_cancelled(pieces, feeds, both, expected[usable[0]], base) or gap
        if tolerance is not None:
            limit = max(limit, metrics.as_share(tolerance, [*expected[index].values()]))
        judged.append((gap, limit, samples[0][index]))
    for extreme, *results in zip(hard, expected[count:], actual[count:]):
        gap, limit = _at_extreme(old, extreme, results[0], results[1], expected[usable[0]])
        if gap.error > limit:
            judged.append((gap, limit, extreme.feeds))
    gap, limit, widest = max(judged, key=lambda item: item[0].error / item[1])
    is_judged = noise_at in usable and base == limits.FLOAT32_ERROR and gap.error <= limit
    if noise_at is not None and is_judged and tolerance is None:
        off = _gain_gap(old.model, expected[noise_at], actual[noise_at])
        if off.error > limits.CHANNEL_GAIN:
            return judge(subject, off, limits.CHANNEL_GAIN), samples[0][noise_at]
    return judge(subject, gap, limit), widest


def _gain_gap(piece: StoredModel, expected: Feeds, actual: Feeds) -> Gap:
    (reference,), (candidate,) = expected.values(), actual.values()
    if (axis := _channel_axis(piece)) is None or np.ndim(reference) < 2 or not reference.size:
        return Gap()
    channel, gain = metrics.gain_error(reference, candidate, axis)
    worst = metrics.gap(reference, candidate).worst
    return Gap(gain, worst, f"the gain of channel {channel} is off")


def _channel_axis(piece: StoredModel) -> int | None:
    """Of a piece that is one linear layer with its scales and shifts, and nothing else."""
    kinds = {node.op_type for node in piece.proto.graph.node}
    linear = kinds & nodes.LINEAR_OPS
    if not linear or not kinds - linear <= _AROUND_LINEAR:
        return None
    return -1 if linear == {"MatMul"} else 1


def _gap(expected: Feeds, actual: Feeds, size: float = 0) -> Gap:
    """With a `size`, errors are shares of that plus each element's own."""
    tolerance = (1, size) if size else None
    return metrics.gap(list(expected.values()), list(actual.values()), tolerance)


def _peak(outputs: Feeds) -> float:
    return max(float(np.abs(array).max(initial=0)) for array in outputs.values())


def _second_look(
    old: ModelRunner,
    feeds: Feeds,
    outputs: tuple[Feeds, Feeds],
    base: float,
) -> tuple[Gap, float]:
    """The gap and its limit, allowing for an old piece that is inaccurate or ill-conditioned."""
    expected, actual = outputs
    gap, rng = _gap(expected, actual), np.random.default_rng(old.runtime.settings.seed)
    variants = old.run_piece([nudged_feeds(feeds, rng) for _ in range(3)])
    with suppress(RunError):  # Some op has no float64 kernel.
        (truth,) = _in_float64(old).run_piece([feeds])
        variants.append(truth)
        if (nearer := _gap(truth, actual)).error < gap.error / 2:
            gap = replace(nearer, problem="against the reference in float64")
    jitter = max(_gap(expected, variant).error for variant in variants)
    return gap, min(max(base, limits.JITTER_FACTOR * jitter), base * limits.FAR_MORE)


def _if_only_cancelled(
    pieces: Pieces,
    feeds: tuple[Feeds, Feeds],
    outputs: tuple[Feeds, Feeds],
    usual: Feeds,
    base: float,
) -> Gap | None:
    """The gap in float64, if that in float32 is nothing beside the usual size of the result.

    On a faint probe 2·Sigmoid(2x) − 1 loses digits that Tanh keeps.
    """
    size = _peak(usual)
    if size and _gap(*outputs, size).error * limits.JITTER_FACTOR <= base:
        with suppress(RunError):
            old, new = (_in_float64(p).run_piece([own])[0] for p, own in zip(pieces, feeds))
            return _gap(old, new)
    return None


def _without_rounding(
    pieces: Pieces,
    feeds: tuple[Feeds, Feeds],
    outputs: tuple[Feeds, Feeds],
    base: float,
    *,
    is_faint: bool,
) -> Gap:
    """The gap of two half-precision pieces in float32, unless the new one rounds much worse.

    On faint probes the squares of any form in primitives underflow, which is no fault.
    """
    rounded = _gap(*outputs)
    try:
        old, new = (_in_float32(piece).run_piece([own])[0] for piece, own in zip(pieces, feeds))
    except RunError:
        return rounded
    old_loss, new_loss = _gap(old, outputs[0]).error, _gap(new, outputs[1]).error
    if math.isinf(new_loss) or (
        not is_faint and new_loss > limits.CLEARLY_MORE * max(old_loss, base)
    ):
        cause = Side(pieces[1], feeds[1]).overflow(feeds[1])
        return replace(rounded, problem=f"the candidate {cause}") if cause else rounded
    return _gap(old, new)


def _in_float32(piece: ModelRunner) -> ModelRunner:
    return ModelRunner(piece.runtime, HOME, half.in_float32(piece.model))


def extremes(noise: Feeds, base: float, *, may_be_flat: bool) -> list[Extreme]:
    """So many deviations from zero, a variance taken as E[x²] − E[x]² is off by 1e-3 and more."""
    floats = {name: array for name, array in noise.items() if tensors.is_float(array)}
    offset = {
        name: array + np.asarray(limits.FAR_MORE, array.dtype) for name, array in floats.items()
    }
    found = [Extreme("far from zero", noise | offset, base * limits.FAR_MORE)]
    if may_be_flat:
        white = {name: np.full_like(array, probes.WHITE) for name, array in floats.items()}
        found.append(Extreme("on a flat input", noise | white, base))
    return found


def _at_extreme(
    old: ModelRunner, extreme: Extreme, expected: Feeds, actual: Feeds, usual: Feeds
) -> tuple[Gap, float]:
    """Both forms may be inaccurate here, so each is measured against the old one in float64."""
    # A flat input gives zeros, which are no measure of size.
    size = _peak(usual)
    if _gap(expected, actual, size).error <= extreme.limit:
        return Gap(), extreme.limit
    (truth,) = _in_float64(old).run_piece([extreme.feeds])
    gap = replace(_gap(truth, actual, size), problem=f"{extreme.where}, against float64")
    return gap, max(extreme.limit, limits.JITTER_FACTOR * _gap(truth, expected, size).error)


def _in_float64(piece: ModelRunner) -> ModelRunner:
    return ModelRunner(piece.runtime, HOME, in_float64(piece.model))


def gaps_side_by_side(
    runner: ModelRunner, pairs: list[tuple[StoredModel, StoredModel]], samples: list[list[Feeds]]
) -> list[Gap]:
    """The widest gap of each pair on its samples, from one session for each side."""
    rounds = [
        {
            f"{index}/{name}": value
            for index, own in enumerate(samples)
            for name, value in own[turn % len(own)].items()
        }
        for turn in range(max(map(len, samples)))
    ]
    old, new = (runner.of(side_by_side(side)).run_piece(rounds) for side in zip(*pairs))

    def part(outputs: Feeds, index: int, piece: StoredModel) -> Feeds:
        return {info.name: outputs[f"{index}/{info.name}"] for info in piece.proto.graph.output}

    gaps = []
    for index, (before, after) in enumerate(pairs):
        results = [(part(a, index, before), part(b, index, after)) for a, b in zip(old, new)]
        usable = [_gap(a, b) for a, b in results if not tensors.has_nan(list(a.values()))]
        gaps.append(metrics.widest(*usable) if usable else Gap(math.inf))
    return gaps
