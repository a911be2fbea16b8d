"""Copy part of a model into a model of its own: a piece."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import onnx
import onnx_ir as ir

from normfold.graph import nodes
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import Tensor

Value = TypeVar("Value", bound=Hashable)
Node = TypeVar("Node", bound=Hashable)


def needs(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, with the values that its subgraphs take from outside."""
    yield from nodes.operands(node)
    for body in nodes.bodies(node):
        inner = (value for item in body for value in needs(item))
        yield from (value for value in (*inner, *body.outputs) if value.graph is not body)


def behind(
    outputs: Iterable[Value],
    producer: Callable[[Value], Node | None],
    reads: Callable[[Node], Iterable[Value]],
) -> tuple[list[Node], list[Value]]:
    """The nodes that compute the outputs, in order, and the values from which they start.

    The walk ends at each value for which `producer` gives None.
    """
    ordered: dict[Node, None] = {}
    sources: dict[Value, None] = {}
    pending = [(value, False) for value in outputs]
    while pending:
        value, ready = pending.pop()
        if (node := producer(value)) is None:
            sources[value] = None
        elif ready:
            ordered[node] = None
        elif node not in ordered:
            pending += [(value, True), *((item, False) for item in reads(node))]
    return list(ordered), list(sources)


class Piece:
    """A model that is being filled with nodes of another, stored or open for editing."""

    def __init__(self, opsets: Iterable[tuple[str, int]]) -> None:
        model = onnx.ModelProto(opset_import=[onnx.helper.make_opsetid(*item) for item in opsets])
        model.ir_version = max(4, onnx.helper.find_min_ir_version_for(model.opset_import, True))
        model.graph.name = "piece"
        self.model, self.graph = StoredModel(model), model.graph
        self._defined: set[str] = set()

    def add_input(self, name: str, dtype: int, shape: Sequence[int | None] | None = None) -> None:
        self.add_declared_input(onnx.helper.make_tensor_value_info(name, dtype, shape))

    def add_declared_input(self, info: onnx.ValueInfoProto) -> None:
        self._defined.add(info.name)
        self.graph.input.append(info)

    def add_constant(self, name: str, tensor: Tensor) -> None:
        """Does nothing if the name is defined already."""
        if name not in self._defined:
            self._defined.add(name)
            self.model.add_initializer(name, tensor)

    def add_node(self, node: ir.Node | onnx.NodeProto) -> onnx.NodeProto:
        added: onnx.NodeProto = self.graph.node.add()
        added.CopyFrom(self.model.serialize_node(node) if isinstance(node, ir.Node) else node)
        if added.op_type == "Attention":
            self._hide_open_widths()
        return added

    def _hide_open_widths(self) -> None:
        """From values of a known rank and an open width, onnx infers a result of width 0."""
        for tensor in (info.type.tensor_type for info in self.graph.input):
            if len(tensor.shape.dim) == 3 and not tensor.shape.dim[-1].dim_value:
                tensor.ClearField("shape")

    def add_output(self, name: str) -> None:
        self.graph.output.add(name=name)


def side_by_side(pieces: Sequence[StoredModel]) -> StoredModel:
    """One model of several with the same opsets. The names of piece 3 start with "3/"."""
    whole = Piece((entry.domain, entry.version) for entry in pieces[0].proto.opset_import)
    for index, piece in enumerate(pieces):
        whole.graph.MergeFrom(onnx.compose.add_prefix_graph(piece.proto.graph, f"{index}/"))
        whole.model.weights |= piece.weights
    return whole.model
