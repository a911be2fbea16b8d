"""Probes: made-up inputs for one piece of a model, chosen to bring out its faults."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator

import numpy as np
import onnx

from normfold.graph import epsilons
from normfold.graph.dataflow import Dataflow
from normfold.inputs import roles
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import SMALLEST_HALF, Array
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.verify import limits

WHITE = 255.0  # The largest pixel, at which the rounding of a flat image shows most.
_PIXELS = 1023.0  # The largest pixel of ten bits.
POOL = 4096  # Values that stand for a tensor, and the most samples of one piece.
_MAX_AIMS = 6  # Thresholds or ε of one piece that get probes of their own.


def probes(
    like: Feeds, varied: Collection[str], pieces: tuple[StoredModel, StoredModel], seed: int
) -> list[Feeds]:
    """Noise in place of some inputs: loud, faint, and near √ε, where a wrong ε shows."""
    if not varied:
        return []
    scales = [1.0, limits.FAINT, limits.FAINTEST]
    is_half = any(like[name].dtype == np.float16 for name in varied)
    # Fainter noise is mostly subnormal in float16, and in float32 its squares are.
    least_root = math.sqrt(np.finfo(np.float32).smallest_normal)
    faintest = SMALLEST_HALF * limits.CLEARLY_MORE if is_half else least_root * limits.FAR_MORE**2
    flows = [Dataflow(piece, like) for piece in pieces]
    found = {number for flow in flows for number in epsilons.within(flow)}
    for root in map(math.sqrt, sorted(found)[:_MAX_AIMS]):
        is_new = all(max(root / scale, scale / root) > limits.CLEARLY_MORE for scale in scales)
        if is_new and root > faintest:
            scales.append(root)
    if any(node.op_type in ("Clip", "Min") for flow in flows for node in flow.nodes):
        scales.append(limits.LOUD)
    return at_scales(like, varied, scales, seed)


def at_scales(like: Feeds, varied: Collection[str], scales: list[float], seed: int) -> list[Feeds]:
    rng = np.random.default_rng(seed)
    noise = {name: rng.standard_normal(like[name].shape, np.float32) for name in varied}
    for name in varied:
        if like[name].any() and like[name].min() >= 0:  # A rewrite may rely on that.
            noise[name] = np.abs(noise[name])
    return [
        like | {name: np.asarray(noise[name] * scale, like[name].dtype) for name in varied}
        for scale in scales
    ]


def tied(like: Feeds, varied: Collection[str], seed: int) -> Feeds:
    """A few halves, so that maxima repeat and numbers lie between two levels."""
    rng = np.random.default_rng(seed)
    halves = {name: rng.integers(-3, 4, like[name].shape) / 2 for name in varied}
    return like | {name: np.asarray(halves[name], like[name].dtype) for name in varied}


def aimed(like: Feeds, varied: Collection[str], numbers: Iterable[float], seed: int) -> list[Feeds]:
    """Values around each threshold and between each two, and noise that reaches past them."""
    rng = np.random.default_rng(seed)
    # The faint probes reach a smaller one.
    ends = sorted({end for end in numbers if not 0 < abs(end) < limits.FAINTEST})[-_MAX_AIMS:]
    centres = [((a + b) / 2, (b - a) / 2) for a, b in itertools.pairwise(ends)]
    centres += [(end, abs(end) / 2) for end in ends if end]

    def drawn(array: Array, centre: float, width: float) -> Array:
        values = centre + width * rng.standard_normal(array.shape, np.float32)
        most = float(np.finfo(array.dtype).max)
        return np.asarray(np.clip(values, -most, most), array.dtype)

    return [
        like | {name: drawn(like[name], *centre) for name in varied} for centre in centres if varied
    ]


def as_given(
    like: Feeds, varied: Collection[str], numbers: Iterable[float], seed: int
) -> list[Feeds]:
    """What a model's inputs hold and activations do not: pixels, and these very numbers."""
    rng, exact = np.random.default_rng(seed), sorted(numbers)
    pools = [rng.uniform(0, _PIXELS, POOL)]
    pools += [np.array([*exact, exact[0] - 1, exact[-1] + 1])] if exact else []
    return [
        like | {name: np.asarray(rng.choice(pool, like[name].shape), np.float32) for name in varied}
        for pool in pools
    ]


def source(name: str, flow: Dataflow) -> onnx.NodeProto:
    """The node that has computed a tensor's elements. A model may rely on that op's bounds."""
    return flow.maker(flow.lineage(name, Trait.PICKS)[-1])


def integer_choices(blank: Feeds, piece: StoredModel, seed: int) -> Iterator[list[Feeds]]:
    """Values for a piece's integer and boolean inputs: varied ones, then zeros in case those fail.

    Indices into a table get as many samples as it takes to read every row.
    """
    if integers := {name: a for name, a in blank.items() if a.dtype.kind in "iub" and a.size}:
        rng, flow, runs = np.random.default_rng(seed), Dataflow(piece, blank), dict[str, Array]()
        for name, array in integers.items():
            use = roles.use_of(name, flow)
            top = 2 if array.dtype == bool else 128 if array.itemsize == 1 else limits.SMALL_COUNT
            count = use.rows if use.role is roles.Role.INDICES else top
            shape = min(-(-count // array.size), POOL), *array.shape
            runs[name] = np.resize(rng.permutation(count), shape).astype(array.dtype)
        count = max(map(len, runs.values()))
        yield [{name: run[i % len(run), ...] for name, run in runs.items()} for i in range(count)]
    yield [{}]
