"""Small questions about nodes and values."""

from collections.abc import Container, Iterator
from typing import Any

import onnx_ir as ir

from normfold.ops import table
from normfold.ops.record import Trait
from normfold.ops.table import standard_ops

RESHAPES = standard_ops(Trait.RESHAPE)
LAYOUT_OPS = standard_ops(Trait.LAYOUT)
CASTS = standard_ops(Trait.CAST)
ARITHMETIC = standard_ops(Trait.ARITHMETIC)
COMPARISONS = standard_ops(Trait.COMPARISON)
LINEAR_OPS = standard_ops(Trait.LINEAR, without=Trait.QUANTIZED)
FUSED_NORMS = standard_ops(Trait.NORM)
REDUCTIONS = standard_ops(Trait.REDUCTION)
UNARY_OPS = standard_ops(Trait.UNARY)
# Of these ops only so many operands are read; of the others, just the shape or the type.
DATA_OPERANDS = {"Shape": 0, "Size": 0, "CastLike": 1}
_REPEATABLE = LAYOUT_OPS | CASTS | ARITHMETIC | UNARY_OPS


def op(node: ir.Node | None) -> str:
    """The op type of a standard node; empty for any other, so that no rule mistakes it."""
    return node.op_type if node is not None and not node.domain else ""


def onnxruntime_norm(node: ir.Node) -> str:
    """The op type of one of onnxruntime's own norms; empty for any other node."""
    return node.op_type if table.of(node).norm and not table.is_standard(node) else ""


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the op's signature requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def reads_data(node: ir.Node, index: int) -> bool:
    """False where a node looks only at the shape or the type of an input."""
    return index < DATA_OPERANDS.get(op(node), index + 1)


def data_operands(node: ir.Node) -> list[ir.Value]:
    indexed = enumerate(node.inputs)
    return [value for index, value in indexed if value is not None and reads_data(node, index)]


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that depend on the value's elements."""
    return list(dict.fromkeys(node for node, index in value.uses() if reads_data(node, index)))


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The only reader of a value, if it is in the same graph and the value is no output."""
    if value.is_graph_output():
        return None
    found = None
    for node, index in value.uses():
        if reads_data(node, index) and node is not found:
            if found is not None:
                return None
            found = node
    return found if found is not None and found.graph is value.graph else None


def is_used(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(value.uses())


def is_alive(value: ir.Value) -> bool:
    """False once an edit has removed the value."""
    return value.graph is not None


def bodies(node: ir.Node) -> Iterator[ir.Graph]:
    for found in node.attributes.values():
        if found.type == ir.AttributeType.GRAPH and not found.is_ref():
            yield found.value
        elif found.type == ir.AttributeType.GRAPHS and not found.is_ref():
            yield from found.value


def walk(graph: ir.Graph) -> Iterator[ir.Node]:
    """All nodes in order, each after the nodes of its subgraphs."""
    for node in graph:
        if node.attributes:
            for body in bodies(node):
                yield from walk(body)
        yield node


def upstream(value: ir.Value, through: Container[str]) -> Iterator[ir.Value]:
    """The value, and then the first input of each such op behind it."""
    yield value
    while (node := value.producer()) is not None and op(node) in through:
        yield (value := operand(node))


def origin(value: ir.Value, through: Container[str]) -> ir.Value:
    """What the value is made from, before any number of such ops."""
    *_, first = upstream(value, through)
    return first


def are_twins(first: ir.Value, second: ir.Value, depth: int = 3) -> bool:
    """Whether two values are one and the same, or one cheap expression written out twice."""
    a, b = first.producer(), second.producer()
    if first is second or a is None or b is None or not depth:
        return first is second
    alike = op(a) == op(b) and op(a) in _REPEATABLE and len(a.inputs) == len(b.inputs)
    return (
        alike
        and a.attributes.keys() == b.attributes.keys()
        and all(attribute(a, name) == attribute(b, name) for name in a.attributes)
        and all(
            x is y or (x is not None and y is not None and are_twins(x, y, depth - 1))
            for x, y in zip(a.inputs, b.inputs)
        )
    )


def permutation(transpose: ir.Node, rank: int) -> list[int]:
    return list(attribute(transpose, "perm", range(rank - 1, -1, -1)))


def keeps_dims(reduction: ir.Node) -> bool:
    return bool(attribute(reduction, "keepdims", 1) == 1)  # Runtimes take any other number as 0.


def is_training(node: ir.Node) -> bool:
    """Whether it is a BatchNormalization on the batch's statistics, or a Dropout with a mode."""
    if op(node) == "BatchNormalization":
        return bool(attribute(node, "training_mode", len(node.outputs) > 1))
    return op(node) == "Dropout" and optional_operand(node, 2) is not None


def epsilon(norm: ir.Node) -> float:
    return float(attribute(norm, "epsilon", table.of(norm).epsilon))


def place(node: ir.Node) -> str:
    """How reports name a node: by its output, as many exporters leave nodes unnamed."""
    return next((value.name for value in node.outputs if value.name), node.op_type)
