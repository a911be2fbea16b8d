"""Run one piece of a model alone, old against new, on the same inputs."""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes, protos, tensors
from normfold.graph.snapshot import Snapshot
from normfold.graph.tensors import Array
from normfold.options import Feeds
from normfold.records import Comparison, Verdict
from normfold.verify import compare, roles
from normfold.verify.compare import Gap
from normfold.verify.float64 import in_float64
from normfold.verify.flow import Flow
from normfold.verify.jitter import nudged_feeds
from normfold.verify.process import RunError
from normfold.verify.runtime import Runtime

_SCALES = (1.0, 1e-2, 1e-3)
_LOUD = 30.0  # Reaches the upper bound of a Clip.
_MAX_WIDENING = 100  # Of the limit, for a piece that is measurably ill-conditioned.
_FAINTEST_HALF = 2e-4
_OFFSET = 100.0  # In deviations. A variance taken as E[x²] − E[x]² is off by 1e-3 and more there.
_WHITE = 255.0
_SMALL_INTEGERS = 8  # They may be sizes of a tensor.
_MAX_SAMPLES = 4096  # Of one piece; each costs a run.
_AROUND_LINEAR = (
    nodes.ARITHMETIC
    | nodes.LAYOUT_OPS
    | nodes.CASTS
    | {"BatchNormalization", "Constant", "Shape", "Expand"}
)


class ReferenceFails(RunError):
    """The old piece does not run on these inputs."""


def probes(
    like: Feeds, varied: Collection[str], pieces: tuple[Snapshot, Snapshot], seed: int
) -> list[Feeds]:
    """Noise in place of some inputs: loud, faint, and near √ε, where a wrong ε shows."""
    if not varied:
        return []
    rng = np.random.default_rng(seed)
    noise = {name: rng.standard_normal(like[name].shape, np.float32) for name in varied}
    for name in varied:
        if like[name].any() and like[name].min() >= 0:  # A rewrite may rely on that.
            noise[name] = np.abs(noise[name])
    scales = list(_SCALES)
    faintest = _FAINTEST_HALF if any(like[name].dtype == np.float16 for name in varied) else 0
    for epsilon in sorted({e for piece in pieces for e in _epsilons(piece)})[:4]:
        root = math.sqrt(epsilon)
        if root > faintest and all(not 1 / 4 < root / scale < 4 for scale in scales):
            scales.append(root)
    if any(node.op_type in ("Clip", "Min") for p in pieces for node in p.proto.graph.node):
        scales.append(_LOUD)
    return [
        like | {name: np.asarray(noise[name] * scale, like[name].dtype) for name in varied}
        for scale in scales
    ]


def integer_choices(blank: Feeds, piece: Snapshot, seed: int) -> Iterator[list[Feeds]]:
    """Values for a piece's integer and boolean inputs: varied ones, then zeros in case those fail.

    Indices into a table get as many samples as it takes to read every row.
    """
    rng, flow = np.random.default_rng(seed), Flow(piece, blank)
    runs: dict[str, Array] = {}
    for name, array in blank.items():
        if array.dtype.kind in "iub" and array.size:
            use = roles.use_of(name, flow)
            top = 2 if array.dtype == bool else 128 if array.itemsize == 1 else _SMALL_INTEGERS
            count = use.rows if use.role is roles.Role.INDICES else top
            samples = min(-(-count // array.size), _MAX_SAMPLES)
            runs[name] = np.resize(rng.permutation(count), (samples, *array.shape)).astype(
                array.dtype
            )
    if runs:
        count = max(map(len, runs.values()))
        yield [{name: run[i % len(run), ...] for name, run in runs.items()} for i in range(count)]
    yield [{}]


def _epsilons(piece: Snapshot) -> Iterator[float]:
    inner = protos.all_nodes(piece.proto)
    found = [a.f for node in inner for a in node.attribute if a.name == "epsilon"]
    return (number for number in (*found, *scalars(piece)) if 1e-30 < number < 1e-2)


def scalars(piece: Snapshot) -> Iterator[float]:
    for tensor in protos.all_tensors(piece.proto):
        if tensor.data_type in tensors.FLOAT_TYPES and math.prod(tensor.dims) == 1:
            yield float(piece.tensor(tensor).numpy().item())


def compare_pieces(
    runtime: Runtime,
    pieces: tuple[Snapshot, Snapshot],
    samples: tuple[list[Feeds], list[Feeds]],
    subject: Comparison,
    dtype: ir.DataType | None = None,
    noise_at: int | None = None,
) -> tuple[Comparison, Feeds]:
    """Outputs are paired by position. Also returns the old piece's inputs with the widest gap.

    The sample `noise_at` also tests each channel's gain. Real activations cannot: they vary in so
    few directions that the rounding of the weights looks like a gain.
    """
    old, new = pieces
    try:
        expected = runtime.run(old, subject.provider, samples[0])
    except RunError as error:
        raise ReferenceFails(str(error)) from None
    usable = [i for i, outputs in enumerate(expected) if not compare.has_nan([*outputs.values()])]
    if not usable:
        detail = "the reference gives NaN or infinity"
        return replace(subject, verdict=Verdict.INCONCLUSIVE, detail=detail), {}
    try:
        actual = runtime.run(new, subject.provider, samples[1])
    except RunError as error:
        return replace(subject, verdict=Verdict.DIFFER, detail=str(error)), samples[0][0]
    dtype = dtype or compare.precision(old.proto)
    base = compare.SITE_LIMITS[dtype]
    judged = []
    for index in usable:
        gap, limit = _gap(expected[index], actual[index]), base
        if base < gap.error and dtype not in tensors.HALF_TYPES:
            both = expected[index], actual[index]
            gap, limit = _second_look(runtime, old, subject.provider, samples[0][index], both, base)
        judged.append((gap, limit, samples[0][index]))
    gap, limit, feeds = max(judged, key=lambda item: item[0].error / item[1])
    is_judged = noise_at in usable and dtype == ir.DataType.FLOAT and gap.error <= limit
    if noise_at is not None and is_judged:
        off = _gain_gap(old, expected[noise_at], actual[noise_at])
        if off.error > compare.GAIN_LIMIT:
            return judge(subject, off, compare.GAIN_LIMIT), samples[0][noise_at]
    return judge(subject, gap, limit), feeds


def _gain_gap(piece: Snapshot, expected: Feeds, actual: Feeds) -> Gap:
    (reference,), (candidate,) = expected.values(), actual.values()
    if (axis := _channel_axis(piece)) is None or np.ndim(reference) < 2 or not reference.size:
        return Gap()
    channel, gain = compare.gain_error(reference, candidate, axis)
    worst = compare.gap(reference, candidate).worst
    return Gap(gain, worst, f"the gain of channel {channel} is off")


def _channel_axis(piece: Snapshot) -> int | None:
    """Of a piece that is one linear layer with its scales and shifts, and nothing else."""
    kinds = {node.op_type for node in piece.proto.graph.node}
    linear = kinds & nodes.LINEAR_OPS
    if not linear or not kinds - linear <= _AROUND_LINEAR:
        return None
    return -1 if linear == {"MatMul"} else 1


def judge(subject: Comparison, gap: Gap, limit: float) -> Comparison:
    agrees = gap.error <= limit
    return replace(
        subject,
        verdict=Verdict.AGREE if agrees else Verdict.DIFFER,
        error=gap.error,
        limit=limit,
        worst=None if agrees else gap.worst,
        detail="; ".join(filter(None, (gap.problem, subject.detail))),
    )


def _gap(expected: Feeds, actual: Feeds, size: float = 0) -> Gap:
    """With a `size`, errors are shares of that plus each element's own."""
    tolerance = (1, size) if size else None
    return compare.gap(list(expected.values()), list(actual.values()), tolerance)


def _second_look(
    runtime: Runtime,
    old: Snapshot,
    provider: str,
    feeds: Feeds,
    outputs: tuple[Feeds, Feeds],
    base: float,
) -> tuple[Gap, float]:
    """The gap and its limit, allowing for an old piece that is inaccurate or ill-conditioned."""
    expected, actual = outputs
    gap, rng = _gap(expected, actual), np.random.default_rng(runtime.settings.seed)
    variants = runtime.run(old, provider, [nudged_feeds(feeds, rng) for _ in range(3)])
    with suppress(RunError):  # Some op has no float64 kernel.
        (truth,) = runtime.run(in_float64(old), "cpu", [feeds])
        variants.append(truth)
        if (nearer := _gap(truth, actual)).error < gap.error / 2:
            gap = replace(nearer, problem="against the reference in float64")
    jitter = max(_gap(expected, variant).error for variant in variants)
    return gap, min(max(base, compare.JITTER_FACTOR * jitter), base * _MAX_WIDENING)


def compare_at_extremes(
    runtime: Runtime,
    pieces: tuple[Snapshot, Snapshot],
    noise: Feeds,
    subject: Comparison,
    *,
    may_be_flat: bool,
) -> Comparison | None:
    """A failure, if a new norm is clearly worse than the old one far from zero or on a flat image.

    Both forms may be inaccurate there, so each is measured against the old one in float64.
    """
    floats = {name: array for name, array in noise.items() if compare.is_float(array)}
    base = compare.SITE_LIMITS[compare.precision(pieces[0].proto)]
    offset = {name: array + np.asarray(_OFFSET, array.dtype) for name, array in floats.items()}
    extremes = [("far from zero", noise | offset, base * _MAX_WIDENING)]
    if may_be_flat:
        white = {name: np.full_like(array, _WHITE) for name, array in floats.items()}
        extremes.append(("on a flat input", noise | white, base))
    samples = [noise, *(feeds for _, feeds, _ in extremes)]
    try:
        usual, *expected = runtime.run(pieces[0], subject.provider, samples)
    except RunError:  # The old piece does not take such inputs.
        return None
    actual = runtime.run(pieces[1], subject.provider, samples[1:])
    # A flat input gives zeros, which are no measure of size.
    size = max(float(np.abs(array).max(initial=0)) for array in usual.values())
    for (where, feeds, limit), old, new in zip(extremes, expected, actual):
        if _gap(old, new, size).error <= limit:
            continue
        (truth,) = runtime.run(in_float64(pieces[0]), "cpu", [feeds])
        gap = _gap(truth, new, size)
        limit = max(limit, compare.JITTER_FACTOR * _gap(truth, old, size).error)
        if gap.error > limit:
            return judge(replace(subject, detail=f"{where}, against float64"), gap, limit)
    return None
