"""Inputs that nobody makes up by chance, for differences that only they can show."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from normfold.graph.dataflow import Dataflow
from normfold.io import protos, tensors
from normfold.ops import table
from normfold.options import Feeds
from normfold.verify.inputs.probes import WHITE
from normfold.verify.inputs.thresholds import numbers

_UNSAFE = ("Exp", "Log", "Div", "Reciprocal")
_LARGEST_GUARD = 1e-3  # A larger constant is no ε.


def against_guards(
    old: Dataflow, new: Dataflow, feeds: Feeds, ranges: Mapping[str, tuple[float, float]]
) -> Iterator[tuple[Feeds, str]]:
    """If the candidate may have lost a guard: zeros, pixels and NaN. Only a NaN behind counts."""
    before, after = _guards(old), _guards(new)
    # In half precision a pixel may overflow a sound model.
    if (not before - after and not _unsafe_ops(new) - _unsafe_ops(old)) or new.halves:
        return
    for name, like in feeds.items():
        if not tensors.is_float(like) or tensors.looks_exact(like) or not like.size:
            continue
        pixels = np.abs(like) * (WHITE / float(np.abs(like).max()))
        choices = {"is all zeros": np.zeros_like(like), f"reaches {WHITE:g}": pixels}
        if _is_tested_for_nan(name, old):
            choices["holds NaN"] = np.where(like == like.max(), np.nan, like)
        for how, values in choices.items():
            values = np.clip(values, *ranges.get(name, (-np.inf, np.inf)))
            yield feeds | {name: np.asarray(values, like.dtype)}, f"where '{name}' {how}"


def _guards(flow: Dataflow) -> Counter[str]:
    found: Counter[str] = Counter()
    for node in flow.nodes:
        op = node.op_type
        if op in ("Add", "Max", "Clip"):
            constants = (number for name in node.input for number in numbers(name, flow))
            found["ε"] += any(0 < number <= _LARGEST_GUARD for number in constants)
        found["ε"] += bool(table.of(node).norm)
        found["NaN"] += op == "IsNaN"
    return found


def _unsafe_ops(flow: Dataflow) -> Counter[str]:
    return Counter(n.op_type for n in protos.walk(flow.nodes) if n.op_type in _UNSAFE)


def _is_tested_for_nan(name: str, flow: Dataflow) -> bool:
    return any(flow.nodes[index].op_type == "IsNaN" for index in flow.readers.get(name, ()))


def with_other_weights(old: Dataflow, new: Dataflow, feeds: Feeds) -> Iterator[tuple[Feeds, str]]:
    """If both let the caller replace a weight, and use it in different places."""
    for name in sorted(_replaceable(old) & _replaceable(new) - feeds.keys()):
        if _uses(name, old) == _uses(name, new):
            continue
        before, after = (tensors.read(f.model.tensor(f.initializers[name])) for f in (old, new))
        if tensors.is_float(before) and np.array_equal(before, after):
            other = np.asarray(before * 1.5 + 0.25, before.dtype)
            yield feeds | {name: other}, f"where the caller replaces the default of '{name}'"


def _replaceable(flow: Dataflow) -> set[str]:
    proto = flow.model.proto
    listed = {info.name for info in proto.graph.input if proto.ir_version >= 4}
    return listed & flow.initializers.keys() & flow.readers.keys()


def _uses(name: str, flow: Dataflow) -> Counter[tuple[str, int]]:
    readers = (flow.nodes[index] for index in flow.readers[name])
    return Counter(
        (n.op_type, at) for n in readers for at, item in enumerate(n.input) if item == name
    )
