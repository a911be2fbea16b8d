"""Put another interface around a model: other names, order and types, and fewer outputs."""

from collections.abc import Sequence

import onnx

from normfold.graph.dataflow import Dataflow
from normfold.io import protos
from normfold.io.stored_model import StoredModel

Port = tuple[str | None, onnx.ValueInfoProto]
"""The model's own input or output, and what it is to look like. None for an input that it lacks."""


def with_inputs(stored: StoredModel, ports: Sequence[Port]) -> StoredModel:
    """Inputs that are not listed stay, behind the others."""
    model = protos.copied(stored.proto)
    graph = model.graph
    own = {info.name: protos.copied(info) for info in graph.input}
    casts = [(name, info) for name, info in ports if name and _needs_cast(own[name], info)]
    names = _renaming(ports, {name for name, _ in casts})
    protos.rename(graph, names)
    for name, info in casts:
        to = own[name].type.tensor_type.elem_type
        graph.node.insert(0, onnx.helper.make_node("Cast", [info.name], [names[name]], to=to))
    listed = {name for name, _ in ports}
    del graph.input[:]
    graph.input.extend(
        [*(info for _, info in ports), *(i for n, i in own.items() if n not in listed)]
    )
    for info in (*graph.input[len(ports) :], *graph.output):
        info.name = names.get(info.name, info.name)
    return StoredModel(model, stored.weights, stored.origin)


def with_outputs(
    stored: StoredModel, ports: Sequence[tuple[str, onnx.ValueInfoProto]]
) -> StoredModel:
    """For a sorted model. The nodes that only other outputs need are dropped."""
    model = protos.copied(stored.proto)
    graph = model.graph
    own = {info.name: protos.copied(info) for info in graph.output}
    flow = Dataflow(stored, ())
    del graph.node[:]
    graph.node.extend(
        flow.nodes[index] for index in flow.behind([name for name, _ in ports], ())[0]
    )
    # An input or a weight that is also an output keeps its name.
    indirect = {
        name
        for name, info in ports
        if _needs_cast(own[name], info) or (name != info.name and name not in flow.position)
    }
    names = _renaming(ports, indirect)
    names = {old: new for old, new in names.items() if all(old != i.name for i in graph.input)}
    protos.rename(graph, names)
    del graph.output[:]
    for name, info in ports:
        graph.output.append(own[name])
        graph.output[-1].name = info.name
        if _needs_cast(own[name], info):
            to = graph.output[-1].type.tensor_type.elem_type = info.type.tensor_type.elem_type
            graph.node.append(
                onnx.helper.make_node("Cast", [names.get(name, name)], [info.name], to=to)
            )
        elif name in indirect:
            graph.node.append(
                onnx.helper.make_node("Identity", [names.get(name, name)], [info.name])
            )
    return StoredModel(model, stored.weights, stored.origin)


def with_types_of(like: StoredModel, stored: StoredModel) -> StoredModel:
    """For two models whose inputs and outputs differ at most in their types."""
    old, new = like.proto.graph, stored.proto.graph
    weights, own = {t.name for t in old.initializer}, {info.name: info for info in new.input}
    inputs = [info for info in old.input if info.name not in weights]
    if any(_needs_cast(own[info.name], info) for info in inputs):
        stored = with_inputs(stored, [(info.name, info) for info in inputs])
    if any(map(_needs_cast, old.output, new.output)):
        stored = with_outputs(stored, [(info.name, info) for info in old.output])
    return stored


def _needs_cast(own: onnx.ValueInfoProto, wanted: onnx.ValueInfoProto) -> bool:
    types = {info.type.tensor_type.elem_type for info in (own, wanted)}
    return len(types - {0}) == 2


def _renaming(ports: Sequence[Port], indirect: set[str]) -> dict[str, str]:
    """Tensors inside make way for the new names. The `indirect` ones get a node in between."""
    names = {info.name: f"{info.name}/inner" for _, info in ports}
    for name, info in ports:
        if name is not None:
            names[name] = f"{name}/own" if name in indirect else info.name
    return names
