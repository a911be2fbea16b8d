"""A model as the float16 passes see it: all its graphs as one flow of tensors."""

import math
from collections.abc import Container, Iterable, Iterator

import onnx_ir as ir

from normfold.graph import nodes, recoding
from normfold.graph.facts import dims
from normfold.graph.facts.dims import Dim
from normfold.graph.facts.facts import Facts
from normfold.io import tensors
from normfold.ops import table
from normfold.ops.record import Trait

# Times the largest value seen. Scaling costs nothing until numbers underflow, so this is generous.
HEADROOM = 16
_COORDINATES = 4  # A product over no more terms moves points or makes angles, and is no layer.


class Flow:
    """Which tensors change from run to run, and what each is made from. Stale after any edit."""

    def __init__(self, facts: Facts) -> None:
        self.facts, self.main = facts, facts.model.graph
        self.nodes = list(nodes.walk(self.main))
        self.owners = {body: node for node in self.nodes for body in nodes.bodies(node)}
        # A weight that is also an input may be replaced by the caller, so it is among these.
        self.dynamic = {value for graph in (self.main, *self.owners) for value in graph.inputs}
        for node in self.nodes:
            if self._varies(node):
                self.dynamic.update(v for v in node.outputs if not facts.is_constant(v))
        self.active = [node for node in self.nodes if self.dynamic.intersection(node.outputs)]

    def stored(self) -> Iterator[ir.Value]:
        """The initializers of all graphs."""
        return (v for graph in (self.main, *self.owners) for v in graph.initializers.values())

    def _varies(self, node: ir.Node) -> bool:
        is_random = Trait.RANDOM in table.of(node) and node.op_type != "Dropout"
        read = nodes.data_operands(node) or nodes.operands(node)
        return is_random or any(nodes.bodies(node)) or not self.dynamic.isdisjoint(read)

    def is_float(self, value: ir.Value | None) -> bool:
        return value is not None and self.facts.dtype(value) in tensors.FLOAT_TYPES

    def floats(self, node: ir.Node) -> list[ir.Value]:
        """The float activations that a node reads."""
        return [v for v in nodes.data_operands(node) if v in self.dynamic and self.is_float(v)]

    def is_fixed(self, node: ir.Node, *indices: int) -> bool:
        """Also true of an input that is absent."""
        return self.dynamic.isdisjoint(nodes.optional_operand(node, index) for index in indices)

    def sources(self, value: ir.Value) -> list[ir.Value]:
        """What a tensor is computed from, across the borders of bodies too."""
        if (node := value.producer()) is None:
            owner = self.owners.get(value.graph) if value.graph is not None else None
            if owner is None or value.graph is None or not value.is_graph_input():
                return []
            index = value.graph.inputs.index(value)
            return list(filter(None, [nodes.optional_operand(owner, index)]))
        bodies = list(nodes.bodies(node))
        index = (value.index() or 0) + (1 if node.op_type == "Loop" else 0)  # Past the condition.
        given = [body.outputs[index] for body in bodies if index < len(body.outputs)]
        return given if bodies else nodes.data_operands(node)

    def behind(self, values: Iterable[ir.Value], within: Container[ir.Value]) -> set[ir.Value]:
        """These and all that they are computed from, as far as a path stays `within`."""
        pending, found = list(values), set()
        while pending:
            if (value := pending.pop()) in within and value not in found:
                found.add(value)
                pending += self.sources(value)
        return found

    def readers(self, value: ir.Value) -> Iterator[ir.Node | ir.Graph]:
        return (reader for reader, _ in recoding.ports(value))

    def terms(self, node: ir.Node) -> Dim | None:
        """How many products a linear op adds for one element; None for any other op."""
        if nodes.op(node) not in (*nodes.LINEAR_OPS, "Einsum"):
            return None
        first, second = (self.facts.shape(v) for v in [*nodes.operands(node), node.outputs[0]][:2])
        if node.op_type == "Einsum":
            return self._einsum_terms(node)
        if node.op_type == "Conv" and second:
            return dims.product(second[1:])
        if node.op_type == "ConvTranspose" and second:
            return dims.product((second[0], *second[2:]))
        lengths = [first[0 if nodes.attribute(node, "transA") else -1]] if first else []
        lengths += (
            [second[-1] if nodes.attribute(node, "transB") else second[-2:][0]] if second else []
        )
        return next((length for length in lengths if isinstance(length, int)), dims.fresh())

    def _einsum_terms(self, node: ir.Node) -> Dim:
        inputs, arrow, result = nodes.attribute(node, "equation").replace(" ", "").partition("->")
        lengths: dict[str, list[Dim]] = {}
        for letters, value in zip(inputs.split(","), nodes.operands(node)):
            head, _, tail = letters.partition("...")
            shape = self.facts.shape(value) or dims.fresh_shape(len(letters))
            for letter, length in (*zip(head, shape), *zip(tail[::-1], shape[::-1])):
                lengths.setdefault(letter, []).append(length)
        summed = (
            own for letter, own in lengths.items() if (letter not in result if arrow else own[1:])
        )
        return dims.product(next((n for n in own if isinstance(n, int)), own[0]) for own in summed)

    def is_layer(self, node: ir.Node) -> bool:
        """Whether it does the heavy work, where float16 pays."""
        terms = self.terms(node)
        if terms is None:
            return Trait.ATTENTION | Trait.RECURRENT | Trait.LINEAR in table.of(node)
        if not isinstance(terms, int):
            return True
        return terms > _COORDINATES and not self._is_a_mean_position(node, terms)

    def _is_a_mean_position(self, product: ir.Node, terms: int) -> bool:
        """Whether it weighs a few stored coordinates with a Softmax."""
        shares = nodes.origin(nodes.operand(product), nodes.LAYOUT_OPS).producer()
        points = self.facts.small(nodes.optional_operand(product, 1), terms * _COORDINATES)
        return nodes.op(shares) == "Softmax" and points is not None

    def is_lookup(self, node: ir.Node) -> bool:
        """Whether it picks rows from a stored table."""
        if nodes.op(node) != "Gather" or not self.is_fixed(node, 0):
            return False
        shape = dims.static(self.facts.shape(nodes.operand(node)))
        return shape is not None and math.prod(shape[1:]) > _COORDINATES

    def power(self, node: ir.Node) -> float | None:
        """Of a node that raises its one activation to a power, maybe times a constant."""
        kind = nodes.op(node)
        if kind == "Pow":
            return self.facts.scalar(node.inputs[1])
        if kind == "Mul" and node.inputs[0] is node.inputs[1]:
            return 2
        if kind == "Div" and self.is_fixed(node, 0):
            return -1
        return {"Sqrt": 0.5, "Reciprocal": -1, "ReduceSumSquare": 2}.get(kind)

    def bias(self, layer: ir.Node) -> ir.Value | None:
        """Its own, or the vector that its only reader adds."""
        if weights := table.of(layer).weights:
            return nodes.optional_operand(layer, weights[1])
        reader = nodes.sole_reader(layer.outputs[0])
        added = nodes.operands(reader) if reader is not None and nodes.op(reader) == "Add" else []
        vectors = (v for v in added if sum(dim != 1 for dim in self.facts.shape(v) or ()) < 2)
        return next((value for value in vectors if value not in self.dynamic), None)
