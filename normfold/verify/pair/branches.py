"""Put the branch that an input takes in the place of its If, so that its layers can be seen."""

from collections.abc import Sequence

import onnx

from normfold.io import protos
from normfold.io.stored_model import StoredModel
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.verify.pair.side import Side

Choices = tuple[bool, ...]
_WORKING = table.names(Trait.LINEAR | Trait.ARITHMETIC | Trait.UNARY) - {"Identity"}


def with_layers(model: StoredModel) -> list[onnx.NodeProto]:
    """The Ifs of the main graph that compute something, unlike those that only squeeze."""
    ifs = (node for node in model.proto.graph.node if node.op_type == "If")
    return [node for node in ifs if any(inner.op_type in _WORKING for inner in protos.walk([node]))]


def taken(side: Side, feeds: Feeds) -> Choices:
    names = [node.input[0] for node in with_layers(side.model)]
    values = {n: side.model.tensor(t).numpy() for n in names if (t := side.stored(n)) is not None}
    values.update(side.traced(set(names), feeds))
    return tuple(bool(values[name].item()) for name in names)


def inlined(stored: StoredModel, choices: Sequence[bool]) -> StoredModel:
    """With one branch of each If in its place, so that the layers inside can run one by one."""
    if not choices:
        return stored
    chosen = {node.output[0]: choice for node, choice in zip(with_layers(stored), choices)}
    model = protos.copied(stored.proto)
    graph, outer = model.graph, _defined(model.graph)
    del graph.node[:]
    for node in map(protos.copied, stored.proto.graph.node):
        if (choice := chosen.get(node.output[0])) is None:
            graph.node.append(node)
            continue
        side = "then_branch" if choice else "else_branch"
        body = next(attribute.g for attribute in node.attribute if attribute.name == side)
        # A name inside may be that of another If, or of a later tensor outside.
        clashing = _defined(body) & (_defined(graph) | outer)
        names = {name: f"{node.output[0]}/{name}" for name in clashing}
        protos.rename(body, names)
        graph.initializer.extend(body.initializer)
        graph.node.extend(body.node)
        for inner, name in zip((info.name for info in body.output), node.output):
            graph.node.add(op_type="Identity", input=[names.get(inner, inner)], output=[name])
    return StoredModel(model, stored.weights)


def _defined(graph: onnx.GraphProto) -> set[str]:
    made = {name for node in graph.node for name in node.output if name}
    return made.union(tensor.name for tensor in graph.initializer)
