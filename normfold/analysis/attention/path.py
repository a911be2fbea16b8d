"""The nodes from the product of queries and keys, through a Softmax, to that with the values."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from normfold.analysis.attention import views
from normfold.analysis.attention.products import is_product
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.ops.record import Trait
from normfold.ops.table import standard_ops

_LONGEST = 12  # Nodes on either side of the Softmax. Exporters write up to eight.
_ELEMENTWISE = nodes.ARITHMETIC | standard_ops(Trait.UNARY) | {"Where", "Max", "Min", "Clip"}
_CROSSED = nodes.LAYOUT_OPS | nodes.CASTS | _ELEMENTWISE | {"Softmax"}


class Link(NamedTuple):
    """A node on the path, and its input that is on the path."""

    node: ir.Node
    read: ir.Value


class Path(NamedTuple):
    """The links run from behind the `first` product to the second, which is the last of them."""

    first: ir.Node
    links: list[Link]


def through(softmax: ir.Node, facts: Facts) -> Path | None:
    """None if the Softmax is not between two products. The ops on the way may do anything."""
    onward = next(_onward(softmax.outputs[0], facts, _LONGEST), None)
    x = nodes.operand(softmax)
    back = list(_back(x, facts, _LONGEST)) if onward else []
    if onward is None or not back:
        return None

    # A bias may come from a product too, but then it has a weight, or is shared by the layers.
    def doubt(path: Path) -> tuple[bool, bool, int]:
        is_shared = any(nodes.sole_reader(link.read) is not link.node for link in path.links)
        return any(map(facts.is_constant, path.first.inputs)), is_shared, len(path.links)

    first, links = min(back, key=doubt)
    return Path(first, [*links, Link(softmax, x), *onward])


def is_nan_guard(link: Link, facts: Facts) -> bool:
    """Whether it is Where(IsNaN(x), 0, x)."""
    if nodes.op(link.node) != "Where":
        return False
    condition, zero, x = nodes.operands(link.node)
    test, fill = condition.producer(), facts.unexpanded(zero)
    if test is None or nodes.op(test) != "IsNaN" or fill is None or fill.any():
        return False
    return test.inputs[0] is x is link.read and nodes.sole_reader(condition) is link.node


def _back(value: ir.Value, facts: Facts, steps: int) -> Iterator[Path]:
    node = value.producer()
    if node is None or not facts.is_activation(value):
        return
    if is_product(node):
        yield Path(node, [])
    elif steps and nodes.op(node) in _CROSSED - {"Softmax"}:
        scaled = views.scaling(node, facts)
        for operand in [scaled[0]] if scaled else _carried(node):
            for first, links in _back(operand, facts, steps - 1):
                yield Path(first, [*links, Link(node, operand)])


def _onward(value: ir.Value, facts: Facts, steps: int) -> Iterator[list[Link]]:
    for node in nodes.readers(value):
        link = Link(node, value)
        if is_product(node):
            if all(map(facts.is_activation, nodes.operands(node))):
                yield [link]
        elif steps and nodes.op(node) in _CROSSED and value in _carried(node):
            yield from ([link, *rest] for rest in _onward(node.outputs[0], facts, steps - 1))


def _carried(node: ir.Node) -> list[ir.Value]:
    """The inputs whose numbers go into the result."""
    if node.op_type == "IsNaN":
        return []
    if node.op_type == "Where":
        return nodes.operands(node)[1:]
    return nodes.operands(node)[: None if node.op_type in _ELEMENTWISE else 1]
