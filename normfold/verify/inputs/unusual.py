"""Inputs that nobody makes up by chance, for differences that only they can show."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from normfold.graph import epsilons
from normfold.graph.dataflow import Dataflow
from normfold.inputs import roles
from normfold.io import protos, tensors
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.verify.inputs.probes import WHITE


def against_guards(
    old: Dataflow, new: Dataflow, feeds: Feeds, ranges: Mapping[str, tuple[float, float]]
) -> Iterator[tuple[Feeds, str]]:
    """If the candidate may have lost a guard: zeros, pixels and NaN. Only a NaN behind counts."""
    if not _guards(old) - _guards(new) and not _unsafe_ops(new) - _unsafe_ops(old):
        return
    for name, like in feeds.items():
        if not tensors.is_float(like) or tensors.looks_exact(like) or not like.size:
            continue
        pixels = np.abs(like) * (WHITE / float(np.abs(like).max()))
        choices = {"is all zeros": np.zeros_like(like)}
        if not new.halves:  # There a pixel may overflow a sound model.
            choices[f"reaches {WHITE:g}"] = pixels
        if _is_tested_for_nan(name, old):
            choices["holds NaN"] = np.where(like == like.max(), np.nan, like)
        for how, values in choices.items():
            values = np.clip(values, *ranges.get(name, (-np.inf, np.inf)))
            yield feeds | {name: np.asarray(values, like.dtype)}, f"where '{name}' {how}"


def _guards(flow: Dataflow) -> Counter[str]:
    tests = sum(node.op_type == "IsNaN" for node in flow.nodes)
    return Counter({"ε": len(epsilons.within(flow)), "NaN": tests})


def _unsafe_ops(flow: Dataflow) -> Counter[str]:
    return Counter(n.op_type for n in protos.walk(flow.nodes) if Trait.UNSAFE in table.of(n))


def _is_tested_for_nan(name: str, flow: Dataflow) -> bool:
    return any(flow.nodes[index].op_type == "IsNaN" for index in flow.readers.get(name, ()))


def other_integers(
    flow: Dataflow, names: Iterable[str], feeds: Feeds
) -> Iterator[tuple[Feeds, str]]:
    """For inputs that are plain numbers: negative ones, and ones too large for a narrower type."""
    for name in names:
        like = feeds[name]
        is_signed = isinstance(like, np.ndarray) and like.dtype.kind == "i" and like.size
        if is_signed and roles.use_of(name, flow).role is roles.Role.OTHER:
            counts = 1 + np.arange(like.size).reshape(like.shape) % np.iinfo(like.dtype).max
            huge = np.iinfo(like.dtype).max // 2 ** (like.itemsize * 2) - counts
            for values, how in ((-counts, "negative"), (huge, "huge")):
                yield feeds | {name: np.asarray(values, like.dtype)}, f"where '{name}' is {how}"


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
