"""Probes: made-up inputs for one piece of a model, chosen to bring out its faults."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from normfold.graph import nodes
from normfold.graph.dataflow import Dataflow
from normfold.inputs import roles
from normfold.io import protos, tensors
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import Array
from normfold.options import Feeds

_SCALES = (1.0, 1e-2, 1e-3)  # Of the noise. A wrong ε shows only in the faint ones.
_LOUD = 30.0  # Reaches the upper bound of a Clip.
WHITE = 255.0  # The largest pixel, at which the rounding of a flat image shows most.
_PIXELS, _POOL = 1023.0, 4096  # The largest pixel of ten bits, and how many values are drawn.

_MAX_AIMS = 6  # Thresholds of one piece that get probes of their own.
_TINY_THRESHOLD = 1e-4  # Below this it is an ε, which the faint probes are for.
_KEEP_BOUNDS = nodes.LAYOUT_OPS | {"Slice", "Gather", "Split", "MaxPool", "ReduceMax"}
_BOUNDS = {
    **dict.fromkeys(("Sigmoid", "HardSigmoid", "Softmax"), (0.0, 1.0)),
    **dict.fromkeys(("Tanh", "Sin", "Cos", "Erf", "Softsign"), (-1.0, 1.0)),
    **dict.fromkeys(("Relu", "Abs", "Exp", "Sqrt", "Softplus"), (0.0, math.inf)),
}
_FAINTEST_HALF = 2e-4  # Fainter noise is mostly subnormal in float16.


_SMALL_INTEGERS = 8  # They may be sizes of a tensor.
_MAX_SAMPLES = 4096  # Of one piece; each costs a run.


def probes(
    like: Feeds, varied: Collection[str], pieces: tuple[StoredModel, StoredModel], seed: int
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


def aimed(like: Feeds, varied: Collection[str], limits: Iterable[float], seed: int) -> list[Feeds]:
    """Values around each threshold and between each two, and noise that reaches past them."""
    rng = np.random.default_rng(seed)
    ends = sorted({limit for limit in limits if not 0 < abs(limit) < _TINY_THRESHOLD})[-_MAX_AIMS:]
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
    like: Feeds, varied: Collection[str], limits: Iterable[float], seed: int
) -> list[Feeds]:
    """What a model's inputs hold and activations do not: pixels, and these very numbers."""
    rng, exact = np.random.default_rng(seed), sorted(limits)
    pools = [rng.uniform(0, _PIXELS, _POOL)]
    pools += [np.array([*exact, exact[0] - 1, exact[-1] + 1])] if exact else []
    return [
        like | {name: np.asarray(rng.choice(pool, like[name].shape), np.float32) for name in varied}
        for pool in pools
    ]


def bounds(name: str, flow: Dataflow) -> tuple[float, float] | None:
    """What a tensor's op keeps it within. A model may rely on that, so probes stay there too."""
    while name in flow.position:
        node = flow.nodes[flow.position[name]]
        if node.op_type not in _KEEP_BOUNDS:
            return _BOUNDS.get(node.op_type)
        name = node.input[0]
    return None


def integer_choices(blank: Feeds, piece: StoredModel, seed: int) -> Iterator[list[Feeds]]:
    """Values for a piece's integer and boolean inputs: varied ones, then zeros in case those fail.

    Indices into a table get as many samples as it takes to read every row.
    """
    rng, flow = np.random.default_rng(seed), Dataflow(piece, blank)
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


def _epsilons(piece: StoredModel) -> Iterator[float]:
    inner = protos.all_nodes(piece.proto)
    found = [a.f for node in inner for a in node.attribute if a.name == "epsilon"]
    return (number for number in (*found, *scalars(piece)) if 1e-30 < number < 1e-2)


def scalars(piece: StoredModel) -> Iterator[float]:
    for tensor in protos.all_tensors(piece.proto):
        if tensor.data_type in tensors.FLOAT_TYPES and math.prod(tensor.dims) == 1:
            yield float(piece.tensor(tensor).numpy().item())
