"""Probes: made-up inputs for one piece of a model, chosen to bring out its faults."""

import math
from collections.abc import Collection, Iterator

import numpy as np

from normfold.graph.dataflow import Dataflow
from normfold.inputs import roles
from normfold.io import protos, tensors
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import Array
from normfold.options import Feeds

_SCALES = (1.0, 1e-2, 1e-3)  # Of the noise. A wrong ε shows only in the faint ones.
_LOUD = 30.0  # Reaches the upper bound of a Clip.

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
