"""Which input or output of one model stands for which of another."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import onnx

from normfold.graph.dataflow import Dataflow
from normfold.inputs import roles
from normfold.inputs.declared import declared_shape, required_inputs
from normfold.io import tensors
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import Array
from normfold.options import Feeds

Infos: TypeAlias = Sequence[onnx.ValueInfoProto]
Matches: TypeAlias = dict[str, str]
"""From the reference's names to the candidate's."""


def namesakes(old: Infos, new: Infos) -> Matches:
    names = {info.name for info in new}
    return {info.name: info.name for info in old if info.name in names}


def inputs(reference: StoredModel, candidate: StoredModel) -> Matches:
    """By name; then by type and shape, by what the graphs do with them, and last by their order."""
    old, new = required_inputs(reference.proto), required_inputs(candidate.proto)
    before, after = _uses(reference, old), _uses(candidate, new)
    found = namesakes(old, new)
    _extend(found, old, new, lambda a, b: 0 if before[a] == after[b] else 1)
    return found


def _uses(model: StoredModel, infos: Infos) -> dict[str, roles.Use]:
    flow = Dataflow(model, (info.name for info in infos))
    return {info.name: roles.use_of(info.name, flow) for info in infos}


def outputs(old: Infos, new: Infos, values: Callable[[], tuple[Feeds, Feeds]]) -> Matches:
    """By name; then by type and shape. Their `values` in one run only choose among those."""
    found = namesakes(old, new)
    if len(found) == min(len(old), len(new)):
        return found
    before, after = values()
    # With as many outputs, or with none paired, even one of a wrong shape stands for another.
    misfit = 2 if len(old) == len(new) or not found else math.inf

    def apart(a: str, b: str) -> float:
        x, y = before.get(a), after.get(b)
        if not isinstance(x, np.ndarray) or not isinstance(y, np.ndarray):
            return 1
        return distance(x, y) if x.shape == y.shape else misfit

    _extend(found, old, new, apart)
    return found


def distance(old: Array, new: Array) -> float:
    """From 0 for equal numbers to 1."""
    if not {old.dtype.kind, new.dtype.kind} <= set("fiub"):
        return 1
    a, b = (np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0) for array in (old, new))
    return float(np.linalg.norm(a - b) / (np.linalg.norm(a) + np.linalg.norm(b) or 1))


def _extend(found: Matches, old: Infos, new: Infos, measure: Callable[[str, str], float]) -> None:
    """The closest pairs first; among equals, in order."""
    choices = [
        (measure(a.name, b.name), i, j)
        for i, a in enumerate(old)
        for j, b in enumerate(new)
        if a.name not in found and b.name not in found.values() and is_like(a.type, b.type)
    ]
    for apart, i, j in sorted(choices):
        is_free = old[i].name not in found and new[j].name not in found.values()
        if is_free and math.isfinite(apart):
            found[old[i].name] = new[j].name


def is_like(old: onnx.TypeProto, new: onnx.TypeProto) -> bool:
    """Whether a Cast and fixed sizes can make one of the other."""
    kinds = {old.WhichOneof("value"), new.WhichOneof("value")} - {None}
    if kinds != {"tensor_type"}:
        return len(kinds) < 2
    types = [kind.tensor_type.elem_type for kind in (old, new)]
    families = {(t in tensors.FLOAT_TYPES, t == onnx.TensorProto.STRING) for t in types if t}
    before, after = declared_shape(old), declared_shape(new)
    if len(families) > 1 or before is None or after is None:
        return len(families) < 2
    pairs = zip(before, after)
    return len(before) == len(after) and all(a == b or str in (type(a), type(b)) for a, b in pairs)
