"""Run one piece of a model alone, old against new, on the same inputs."""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir

from normfold.graph import nodes, protos, tensors
from normfold.graph.snapshot import Snapshot
from normfold.options import Feeds
from normfold.records import Comparison, Verdict
from normfold.verify import compare
from normfold.verify.compare import Gap
from normfold.verify.jitter import nudged_feeds, with_exact_sums
from normfold.verify.process import RunError
from normfold.verify.runtime import Runtime

_SCALES = (1.0, 1e-2, 1e-3)
_LOUD = 30.0  # Reaches the upper bound of a Clip.
_MAX_WIDENING = 100  # Of the limit, for a piece that is measurably ill-conditioned.
_FAINTEST_HALF = 2e-4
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
        if base < gap.error < base * _MAX_WIDENING and dtype not in tensors.HALF_TYPES:
            jitter = _jitter(runtime, old, subject.provider, samples[0][index], expected[index])
            limit = min(max(base, compare.JITTER_FACTOR * jitter), base * _MAX_WIDENING)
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


def _gap(expected: Feeds, actual: Feeds) -> Gap:
    return compare.gap(list(expected.values()), list(actual.values()))


def _jitter(runtime: Runtime, piece: Snapshot, provider: str, feeds: Feeds, exact: Feeds) -> float:
    rng = np.random.default_rng(runtime.settings.seed)
    runs = runtime.run(piece, provider, [nudged_feeds(feeds, rng) for _ in range(3)])
    with suppress(RunError):
        runs += runtime.run(with_exact_sums(piece), provider, [feeds])
    return max(_gap(exact, outputs).error for outputs in runs)


def piece(like: ir.Model | Snapshot, opset: int | None = None) -> Snapshot:
    """An empty model with the opsets of another, to be filled with some of its nodes."""
    model = onnx.ModelProto()
    model.graph.name = "piece"
    if isinstance(like, Snapshot):
        model.opset_import.extend(like.proto.opset_import)
    else:
        for domain, version in like.opset_imports.items():
            model.opset_import.add(domain=domain, version=version if domain else opset or version)
    model.ir_version = max(4, onnx.helper.find_min_ir_version_for(model.opset_import, True))
    return Snapshot(model)
