"""A sorted model as a flow of named tensors, any stretch of which can be run alone."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from normfold.errors import RunError
from normfold.graph import extract
from normfold.graph.halves import half_types, has_halves
from normfold.graph.nodes import CASTS, DATA_OPERANDS, LAYOUT_OPS
from normfold.io import protos, tensors
from normfold.io.stored_model import StoredModel
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds

_FEW = 4  # Numbers in a constant that holds settings, such as a Slice's ends. More are weights.

Crossing = Callable[[onnx.NodeProto, str], bool]
"""Whether a walk goes on through a node to one of its tensors."""


class Dataflow:
    """Who writes and who reads each tensor of a stored model, given the inputs that are fed."""

    def __init__(self, model: StoredModel, fed: Iterable[str]) -> None:
        graph = model.proto.graph
        self.model = model
        self.nodes = list(graph.node)
        self.reads = [protos.reads(node) for node in self.nodes]
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.outputs = dict.fromkeys(info.name for info in graph.output)
        self.inputs = set(fed)
        self.position: dict[str, int] = {}
        self.readers: dict[str, list[int]] = defaultdict(list)
        self.dynamic = set(self.inputs)  # Not the same on every run.
        self.varying = set(self.inputs)  # Depends on the inputs' elements, not only their shapes.
        for index, (node, reads) in enumerate(zip(self.nodes, self.reads)):
            outputs, op_type = [name for name in node.output[:] if name], node.op_type
            for name in outputs:
                self.position[name] = index
            for name in reads:
                self.readers[name].append(index)
            is_random = op_type in protos.RANDOM_OPS and op_type != "Dropout"
            if is_random or not self.dynamic.isdisjoint(reads):
                self.dynamic.update(outputs)
            if is_random or not self.varying.isdisjoint(reads[: DATA_OPERANDS.get(op_type)]):
                self.varying.update(outputs)

    @cached_property
    def halves(self) -> dict[str, int]:
        """The type of each tensor in half precision."""
        proto = self.model.proto
        return half_types(proto.graph, self.model.opset) if has_halves(proto) else {}

    def reroute(self, index: int, equals: Mapping[str, str]) -> None:
        """Have a node read other tensors, which hold the same values. The model stays as it is."""
        node = protos.copied(self.nodes[index])
        node.input[:] = [equals.get(name, name) for name in node.input]
        for body in protos.subgraphs(node):
            protos.rename(body, {n: equals[n] for n in self.reads[index] if n in equals})
        for name in self.reads[index]:
            self.readers[name].remove(index)
        self.nodes[index], self.reads[index] = node, protos.reads(node)
        for name in self.reads[index]:
            self.readers[name].append(index)

    def stored(self, name: str) -> onnx.TensorProto | None:
        """The tensor behind a name, through ops that keep its shape."""
        while name in self.position:
            node = self.nodes[self.position[name]]
            if node.op_type == "Constant":
                return next((a.t for a in node.attribute if a.name == "value"), None)
            if node.op_type not in ("Identity", "Cast", "CastLike", "DequantizeLinear"):
                return None
            name = node.input[0]
        return self.initializers.get(name)

    def table_dims(self, name: str) -> tuple[int, ...]:
        """Of stored numbers, also if they are tied to a layer's weight in another layout."""
        if name in self.dynamic:
            return ()
        if (stored := self.stored(name)) is not None:
            return tuple(stored.dims) if stored.data_type != stored.STRING else ()
        node = self.maker(name)
        if node.op_type not in ("Transpose", "Reshape") or not (
            dims := self.table_dims(node.input[0])
        ):
            return ()
        if node.op_type == "Reshape":
            sizes = tuple(map(int, self.numbers(node.input[1])))
            return sizes if min(sizes, default=0) > 0 else ()
        order = next((a.ints for a in node.attribute), range(len(dims))[::-1])
        return tuple(dims[axis] for axis in order)

    def numbers(self, name: str) -> list[float]:
        """Of a constant that has only a few, also behind the ops that exporters put around one."""
        if name in self.dynamic:
            return []
        while name in self.position:
            node = self.nodes[self.position[name]]
            if node.op_type == "Constant" and (held := node.attribute[0]).name != "value":
                listed = [*held.ints, *held.floats] or [held.i or held.f]
                return list(map(float, listed)) if len(listed) <= _FEW else []
            if node.op_type not in LAYOUT_OPS | CASTS:
                break
            name = node.input[0]
        stored = self.stored(name)
        if stored is None or math.prod(stored.dims) > _FEW or stored.data_type == stored.STRING:
            return []
        return [float(number) for number in tensors.read(self.model.tensor(stored)).real.flat]

    def number(self, name: str) -> float | None:
        """Of a constant that has only one."""
        numbers = self.numbers(name)
        return numbers[0] if len(numbers) == 1 else None

    def inside(self, body: onnx.GraphProto) -> "Dataflow":
        """A body of one of its nodes as a model, with the constants that it takes from outside."""
        outer = set(protos.reads(onnx.helper.make_node("", [], [], body=body)))
        constants = sorted(outer - self.dynamic)
        model = self.piece(self.behind(constants, ())[0], {}, constants)
        graph = model.proto.graph
        graph.ClearField("output")
        graph.MergeFrom(body)
        # What a body declares may be stale, and it has only been checked against its owner.
        graph.ClearField("input")
        graph.ClearField("value_info")
        return Dataflow(model, (outer & self.dynamic).union(info.name for info in body.input))

    def behind(
        self, outputs: Iterable[str], stops: Container[str], through: Container[str] = ()
    ) -> tuple[list[int], set[str]]:
        """The nodes that compute the outputs, and the stops or inputs from which they start."""
        ends, indices, starts = set(outputs), set[int](), set[str]()
        for name in (pending := list(ends)):
            if (index := self.position.get(name)) is None:
                if name in self.inputs:
                    starts.add(name)
            elif name in stops and name not in ends and name not in through:
                starts.add(name)
            elif index not in indices:
                indices.add(index)
                pending += self.reads[index]
        return sorted(indices), {name for name in starts if self.position.get(name) not in indices}

    def maker(self, name: str) -> onnx.NodeProto:
        """The node that computes a tensor; an empty one for an input or a weight."""
        return self.nodes[self.position[name]] if name in self.position else onnx.NodeProto()

    def lineage(self, name: str, traits: Trait) -> list[str]:
        """A tensor, and the first inputs behind it for as long as their ops have such a trait."""
        names = [name]
        while traits in table.of(node := self.maker(names[-1])):
            names.append(node.input[0])
        return names

    def reached(
        self, names: Iterable[str], crosses: Crossing | None = None, *, backward: bool = False
    ) -> Iterator[str]:
        """These tensors, and then those that are made from them, or they from, nearest first."""
        seen = set(pending := list(dict.fromkeys(names)))
        for name in pending:
            yield name
            makers = [self.position[name]] if name in self.position else []
            for index in makers if backward else self.readers.get(name, ()):
                node = self.nodes[index]
                for other in self.reads[index] if backward else node.output:
                    if other and other not in seen and (crosses is None or crosses(node, other)):
                        seen.add(other)
                        pending.append(other)

    def piece(self, indices: Iterable[int], like: Feeds, outputs: Iterable[str]) -> StoredModel:
        """Some nodes as a model whose inputs have the types of these values."""
        whole = self.model.proto
        piece = extract.Piece((entry.domain, entry.version) for entry in whole.opset_import)
        piece.model.weights = self.model.weights
        declared = {info.name: info for info in whole.graph.input}
        for name, value in like.items():
            piece.add_declared_input(
                declared.get(name) or declared_like(name, value, self.halves.get(name))
            )
        read = dict.fromkeys(outputs)
        for name in read:
            piece.add_output(name)
        for index in indices:
            piece.add_node(self.nodes[index])
            read.update(dict.fromkeys(self.reads[index]))
        stored = (name for name in read if name in self.initializers and name not in like)
        piece.graph.initializer.extend(self.initializers[name] for name in stored)
        sparse = whole.graph.sparse_initializer
        piece.graph.sparse_initializer.extend(item for item in sparse if item.values.name in read)
        return piece.model


def flattened(model: StoredModel) -> StoredModel:
    """The nodes and weights of all graphs in one, to be read but never run."""
    every = list(protos.walk(model.proto.graph.node))
    if not (bodies := [body for node in every for body in protos.subgraphs(node)]):
        return model
    graphs = (model.proto.graph, *bodies)
    flat = onnx.GraphProto(
        node=(node for node in every if not any(protos.subgraphs(node))),
        initializer=(tensor for graph in graphs for tensor in graph.initializer),
    )
    return StoredModel(onnx.ModelProto(graph=flat), model.weights)


def is_list_of_sizes(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "i" and value.ndim == 1


def declared_like(name: str, value: Any, half: int | None = None) -> onnx.ValueInfoProto:
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, np.ndarray):
        raise RunError(f"'{name}' is an empty sequence, an optional or a map, and cannot be fed")
    dtype = half or onnx.helper.np_dtype_to_tensor_dtype(first.dtype)  # bfloat16 comes as float32.
    if isinstance(value, list):
        return onnx.helper.make_tensor_sequence_value_info(name, dtype, None)
    # Without ranks, onnxruntime infers wrong lengths for lists of sizes, and refuses a Resize.
    shape = first.shape if is_list_of_sizes(first) else [None] * first.ndim
    return onnx.helper.make_tensor_value_info(name, dtype, shape)
