"""Copy part of a graph that is being edited into a model of its own."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import Facts
from normfold.graph.snapshot import Snapshot, empty_like
from normfold.graph.tensors import Array


def needs(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, with the values that its subgraphs take from outside."""
    yield from nodes.operands(node)
    for body in nodes.bodies(node):
        inner = (value for item in body for value in needs(item))
        yield from (value for value in (*inner, *body.outputs) if value.graph is not body)


def behind(
    outputs: Iterable[ir.Value],
    stops: Callable[[ir.Value], bool],
    reads: Callable[[ir.Node], Iterable[ir.Value]] = needs,
) -> tuple[list[ir.Node], list[ir.Value]]:
    """The nodes that compute the outputs, in order, and the values from which they start."""
    ordered: dict[ir.Node, None] = {}
    sources: dict[ir.Value, None] = {}
    pending = [(value, False) for value in outputs]
    while pending:
        value, ready = pending.pop()
        node = value.producer()
        if node is None or stops(value):
            sources[value] = None
        elif ready:
            ordered[node] = None
        elif node not in ordered:
            pending += [(value, True), *((item, False) for item in reads(node))]
    return list(ordered), list(sources)


class Excerpt:
    def __init__(self, facts: Facts, opset: int | None = None) -> None:
        self._facts = facts
        self.snapshot: Snapshot = empty_like(facts.model, opset)
        self.graph = self.snapshot.proto.graph
        self._defined: set[str | None] = set()

    def add_input(self, name: str, dtype: ir.DataType) -> None:
        self._defined.add(name)
        self.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, None))

    def add_constant(self, name: str, tensor: ir.TensorProtocol | Array) -> None:
        if name not in self._defined:
            self._defined.add(name)
            wrapped = ir.Tensor(tensor) if isinstance(tensor, np.ndarray) else tensor
            self.snapshot.add_initializer(name, wrapped)

    def add_node(self, node: ir.Node) -> onnx.NodeProto:
        added: onnx.NodeProto = self.graph.node.add()
        added.CopyFrom(self.snapshot.serialize_node(node))
        return added

    def add_output(self, name: str) -> None:
        self.graph.output.add(name=name)
