"""Walking and building ONNX protos."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

import onnx

from normfold.ops import table
from normfold.ops.record import Trait

STANDARD_DOMAINS = ("", "ai.onnx")
RANDOM_OPS = table.standard_ops(Trait.RANDOM)

Proto = TypeVar("Proto", onnx.ModelProto, onnx.NodeProto, onnx.TensorProto, onnx.ValueInfoProto)


def copied(proto: Proto) -> Proto:
    copy = type(proto)()
    copy.CopyFrom(proto)
    return copy


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield attribute.g
        elif attribute.type == onnx.AttributeProto.GRAPHS:
            yield from attribute.graphs


def walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from walk(graph.node)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    yield from walk(model.graph.node)
    for function in model.functions:
        yield from walk(function.node)


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every tensor stored in the model, the main graph's initializers first."""
    yield from _graph_tensors(model.graph)
    for function in model.functions:
        yield from attribute_tensors(function.attribute_proto)
        for node in function.node:
            yield from attribute_tensors(node.attribute)


def _graph_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    for node in graph.node:
        if node.attribute:
            yield from attribute_tensors(node.attribute)


def attribute_tensors(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in attributes:
        for field, content in attribute.ListFields():
            if field.message_type is None:
                continue
            for item in content if field.name.endswith("s") else [content]:
                if isinstance(item, onnx.TensorProto):
                    yield item
                elif isinstance(item, onnx.SparseTensorProto):
                    yield from (item.values, item.indices)
                elif isinstance(item, onnx.GraphProto):
                    yield from _graph_tensors(item)


def reads(node: onnx.NodeProto) -> list[str]:
    """The names a node reads, with those that its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        local = {item.name for item in graph.input} | {item.name for item in graph.initializer}
        local.update(name for inner in graph.node for name in inner.output)
        wanted = [name for inner in graph.node for name in reads(inner)]
        names += [name for name in (*wanted, *(o.name for o in graph.output)) if name not in local]
    return names


def rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Everywhere but in the graph's own inputs and outputs."""
    for item in (*graph.initializer, *graph.value_info):
        item.name = names.get(item.name, item.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for body in subgraphs(node):
            rename(body, names)
            for info in (*body.input, *body.output):
                info.name = names.get(info.name, info.name)


def standard_opset(model: onnx.ModelProto) -> int:
    return next((o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS), 0)


def is_external(tensor: onnx.TensorProto) -> bool:
    return bool(tensor.data_location == onnx.TensorProto.EXTERNAL)


def external_entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def clear_data(tensor: onnx.TensorProto) -> None:
    for name in ("raw", "float", "int32", "int64", "uint64", "double", "external"):
        tensor.ClearField(f"{name}_data")
    tensor.ClearField("data_location")


def point_at(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    clear_data(tensor)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def is_quantizer(node: onnx.NodeProto) -> bool:
    return Trait.QUANTIZER in table.of(node)


def has_weights(node: onnx.NodeProto) -> bool:
    """Whether it, or a node in its bodies, is a product with a weight."""
    return any(Trait.LINEAR in table.of(inner) for inner in walk([node]))
