"""Write a Pad or a Resize for all axes, as before opset 18, rather than for a list of them."""

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.facts.facts import Facts
from normfold.graph.opset.adapters import obstacle
from normfold.graph.patch import Constant, Operand, Step, constant, copy_of, ints, make


def names_axes(node: ir.Node) -> bool:
    if nodes.op(node) == "Pad":
        return nodes.optional_operand(node, 3) is not None
    return nodes.op(node) == "Resize" and "axes" in node.attributes


def for_all_axes(node: ir.Node, facts: Facts) -> Step:
    """The axes that the node does not name get the values that leave them as they are."""
    x, axes = nodes.operand(node), _axes(node, facts)
    rank = facts.rank(x) or 0

    def spread(index: int, neutral: list[int]) -> Operand | None:
        """An input with one or two numbers for each named axis."""
        given = nodes.optional_operand(node, index)
        if given is None or facts.shape(given) == (0,):
            return given
        dtype = facts.dtype(given) or ir.DataType.FLOAT
        filler = constant([number for number in neutral for _ in range(rank)], dtype)
        return _merged(given, filler, axes, rank, len(neutral), facts)

    if node.op_type == "Pad":
        return copy_of(node, {1: spread(1, [0, 0]), 3: None})
    if nodes.attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        raise obstacle(node, "keeps the aspect ratio of only some axes")
    inputs = {1: spread(1, [0, 1]), 2: spread(2, [1])}
    if (sizes := nodes.optional_operand(node, 3)) is not None:
        fixed = dims.static(facts.shape(x))
        inputs[3] = _merged(sizes, ints(fixed) if fixed else make("Shape", x), axes, rank, 1, facts)
    return copy_of(node, inputs, axes=None)


def _axes(node: ir.Node, facts: Facts) -> list[int]:
    rank = facts.rank(nodes.operand(node))
    axes = facts.ints(node, "axes", 3) if node.op_type == "Pad" else nodes.attribute(node, "axes")
    if not rank or axes is None:
        raise obstacle(node, "has axes that are known only at run time")
    return [axis % rank for axis in axes]


def _merged(
    given: ir.Value, filler: Operand, axes: list[int], rank: int, rows: int, facts: Facts
) -> Operand:
    """`rows` of numbers for all axes: the `given` ones for some, and the `filler` for the rest."""
    places = [row * rank + axis for row in range(rows) for axis in axes]
    numbers = facts.small(given)
    if isinstance(filler, Constant) and numbers is not None and numbers.shape == (len(places),):
        merged = filler.tensor.numpy().copy()
        merged[places] = numbers
        return Constant(ir.Tensor(merged))
    order = list(range(rows * rank))
    for index, place in enumerate(places):
        order[place] = rows * rank + index
    return make("Gather", make("Concat", filler, given, axis=0), ints(order))
