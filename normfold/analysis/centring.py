"""How centring, x − mean(x) along one axis, goes back through a node to its operands.

Axes count from the end.
"""

from typing import TypeAlias

import onnx_ir as ir

from normfold.analysis import layout as layouts
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.io import tensors

Axes: TypeAlias = dict[int, int]
"""The operands to centre, each with its axis."""


def of_operands(node: ir.Node, axis: int, facts: Facts) -> Axes | None:
    """What to centre so that the node's result is centred. None if nothing does that."""
    y, kind = node.outputs[0], nodes.op(node)
    length, rank = _length(y, axis, facts), facts.rank(y) or 0
    if node.outputs[1:] or not isinstance(length, int) or facts.dtype(y) not in tensors.FLOAT_TYPES:
        return None
    axes: Axes | None = None
    if kind in ("Add", "Sub", "Sum", "Concat"):
        axes = dict.fromkeys(range(len(node.inputs)), axis)
    elif kind in ("Slice", "Expand", "Neg"):
        axes = {0: axis}
    elif kind in ("Mul", "Div"):
        axes = _of_a_product(node, axis, facts)
    elif kind in nodes.LAYOUT_OPS:
        axes = _of_a_layout_op(node, axis, facts)
    elif kind == "Gather":
        behind = (facts.rank(nodes.operand(node)) or 0) + axis
        axes = {0: axis} if behind > nodes.attribute(node, "axis", 0) >= 0 else None
    elif kind == "MatMul" and axis == -1 and (facts.rank(nodes.operand(node, 1)) or 0) > 1:
        axes = {1: -1}
    elif kind == "Gemm" and axis == -1:
        axes = _with_bias(node, -2 if nodes.attribute(node, "transB") else -1)
    elif kind == "Conv" and axis == 1 - rank and nodes.attribute(node, "group", 1) == 1:
        axes = _with_bias(node, -rank)
    # An operand that is broadcast, joined or cut along the axis has another mean.
    lengths = {_length(nodes.operand(node, at), own, facts) for at, own in (axes or {}).items()}
    return axes if lengths == {length} else None


def _length(value: ir.Value, axis: int, facts: Facts) -> object:
    if (shape := facts.shape(value)) is None:
        return None
    return shape[axis] if len(shape) >= -axis else 1


def _with_bias(layer: ir.Node, weight_axis: int) -> Axes:
    return {1: weight_axis, 2: -1} if nodes.optional_operand(layer, 2) else {1: weight_axis}


def _of_a_product(node: ir.Node, axis: int, facts: Facts) -> Axes | None:
    """The other factor must be the same all along the axis."""
    first, second = (_length(value, axis, facts) for value in nodes.operands(node))
    if second == 1:
        return {0: axis}
    return {1: axis} if first == 1 and node.op_type == "Mul" else None


def _of_a_layout_op(node: ir.Node, axis: int, facts: Facts) -> Axes | None:
    if (shape := facts.shape(nodes.operand(node))) is None:
        return None
    before = layouts.of_shape(shape)
    if (after := layouts.after(node, before, facts)) is None:
        return None
    found = (at for at in range(-len(shape), 0) if before[at] == after[axis])
    return next(({0: at} for at in found), None)
