"""Give two models the same decisions, so that a near tie inside them tips nothing.

They agree if each decision is the same op on inputs that agree, and the rest agrees after it.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import onnx

from normfold.graph.dataflow import Dataflow, declared_like
from normfold.graph.signatures import Signatures
from normfold.io import protos, tensors
from normfold.io.stored_model import StoredModel
from normfold.ops.record import Trait
from normfold.ops.table import standard_ops
from normfold.options import Feeds
from normfold.runners.model import ModelRunner

_DISCRETE_OPS = standard_ops(Trait.COMPARISON | Trait.BREAKS_TIES) | {"Sign", "NonMaxSuppression"}


class Shared(NamedTuple):
    """Both models with each decision's result as an input, and its operands as outputs."""

    reference: StoredModel
    candidate: StoredModel
    feeds: list[Feeds]


def shared(reference: ModelRunner, candidate: ModelRunner, feeds: list[Feeds]) -> Shared | None:
    """None if there are no decisions, or not the same ones."""
    old, new = (Dataflow(side.model, feeds[0]) for side in (reference, candidate))
    before, values = _decisions(reference, old, feeds)
    if not before:
        return None
    after, _ = _decisions(candidate, new, feeds[:1])
    if _recipes(old, before) != _recipes(new, after):
        return None
    originals = [old.nodes[index] for index in before]
    fed = [
        own | {_result(name): found[name] for node in originals for name in node.output if name}
        for own, found in zip(feeds, values)
    ]
    return Shared(
        _opened(old, before, originals, fed[0]), _opened(new, after, originals, fed[0]), fed
    )


def is_discrete(node: onnx.NodeProto) -> bool:
    to_integer = any(a.name == "to" and a.i not in tensors.FLOAT_TYPES for a in node.attribute)
    return node.op_type in _DISCRETE_OPS or (node.op_type == "Cast" and to_integer)


def _decisions(
    runner: ModelRunner, flow: Dataflow, feeds: list[Feeds]
) -> tuple[list[int], list[Feeds]]:
    """The discrete ops on computed floats, and for each input the tensors around them."""
    found = [i for i, n in enumerate(flow.nodes) if is_discrete(n) and n.output[0] in flow.varying]
    if not found:
        return [], []
    model = protos.copied(runner.model.proto)
    around = {n for i in found for n in (*flow.nodes[i].input, *flow.nodes[i].output)}
    wanted = around & flow.dynamic - flow.inputs - flow.outputs.keys()
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(wanted))
    values = runner.of(StoredModel(model, runner.model.weights)).run(feeds)

    def is_rounded(name: str) -> bool:
        value = values[0].get(name)
        return tensors.is_float(value) and not tensors.looks_exact(np.asarray(value))

    return [index for index in found if any(map(is_rounded, flow.nodes[index].input))], values


def _recipes(flow: Dataflow, indices: list[int]) -> list[Hashable]:
    known = Signatures(flow)
    return [(known.nodes[i], *map(known.constants.get, flow.nodes[i].input)) for i in indices]


def _result(name: str) -> str:
    return f"{name}, as the reference has it"


def _opened(
    flow: Dataflow, indices: list[int], originals: list[onnx.NodeProto], like: Feeds
) -> StoredModel:
    """The new inputs and outputs are named after the reference's tensors."""
    model, replaced = protos.copied(flow.model.proto), dict(zip(indices, originals))
    graph = model.graph
    del graph.node[:]
    for index, node in enumerate(flow.nodes):
        if (original := replaced.get(index)) is None:
            graph.node.append(node)
            continue
        for own, name in zip(node.input, original.input):
            if own in flow.dynamic:
                shown = f"{name}, before {original.op_type} {original.output[0]}"
                graph.node.append(onnx.helper.make_node("Identity", [own], [shown]))
                graph.output.add(name=shown)
        for own, name in zip(node.output, filter(None, original.output)):
            graph.input.append(declared_like(_result(name), like[_result(name)]))
            graph.node.append(onnx.helper.make_node("Identity", [_result(name)], [own]))
    return StoredModel(model, flow.model.weights)
