"""Tensors that only repeat a few numbers, whatever size they have at run time.

Each is given as an array of its rank that broadcasts to it.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import constants
from normfold.graph.facts.facts import Facts
from normfold.io import tensors
from normfold.io.tensors import Array

_MOVES = nodes.LAYOUT_OPS | {"Expand", "Tile"}
_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}
_MAX_DEPTH = 4  # Of Casts and arithmetic; `ones(shape).to(x) * scale + bias` has three.


def numbers(value: ir.Value, facts: Facts, depth: int = 0) -> Array | None:
    """The numbers in a constant, or in a constant that is spread to a run-time shape."""

    def origin(start: ir.Value) -> Array | None:
        node, dtype = start.producer(), facts.dtype(start)
        if facts.is_constant(start):
            return stored(start, facts)
        if node is None or dtype is None or dtype not in tensors.FLOAT_TYPES:
            return None
        if (kind := nodes.op(node)) == "ConstantOfShape":
            return facts.unexpanded(start)
        if depth == _MAX_DEPTH or not (kind in nodes.CASTS or kind in _ARITHMETIC):
            return None
        found = [numbers(item, facts, depth + 1) for item in nodes.data_operands(node)]
        known = [array for array in found if array is not None]
        if len(known) < len(found):
            return None
        with np.errstate(all="ignore"):
            result = _ARITHMETIC[kind](*known) if kind in _ARITHMETIC else known[0]
            return np.asarray(result).astype(dtype.numpy())

    return spread(value, facts, origin)


def stored(value: ir.Value, facts: Facts) -> Array | None:
    """A constant, with length 1 on each axis along which it does not vary."""
    array = facts.small(value, constants.MAX_NEW_ELEMENTS)
    if array is None or not array.size:
        return None
    for axis in range(array.ndim):
        if (array == (first := array.take([0], axis))).all():
            array = first
    return array


def spread(
    value: ir.Value, facts: Facts, origin: Callable[[ir.Value], Array | None]
) -> Array | None:
    """Follows the ops that move and repeat elements. `origin` reads where they start."""
    moved = []
    while not facts.is_constant(value) and (node := value.producer()) and nodes.op(node) in _MOVES:
        moved.append(node)
        value = nodes.operand(node)
    array = _with_rank(origin(value), facts.rank(value))
    for node in reversed(moved):
        if array is not None:
            array = _with_rank(_after(node, array, facts), facts.rank(node.outputs[0]))
    return array


def _with_rank(array: Array | None, rank: int | None) -> Array | None:
    if array is None or rank is None or array.ndim > rank:
        return None
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def _after(node: ir.Node, array: Array, facts: Facts) -> Array | None:
    before, after = facts.shape(nodes.operand(node)), facts.shape(node.outputs[0])
    if before is None or after is None:
        return None
    if array.size == 1:
        return array.reshape(())
    if node.op_type == "Transpose":
        return array.transpose(nodes.permutation(node, array.ndim))
    if node.op_type == "Tile":
        is_kept = (length == 1 or a == b for length, a, b in zip(array.shape, before, after))
        return array if all(is_kept) else None
    if node.op_type == "Expand" or _restates_expand(node, facts):
        return array
    if [dim for dim in before if dim != 1] != [dim for dim in after if dim != 1]:
        return None
    lengths = (length for length, dim in zip(array.shape, before) if dim != 1)
    return array.reshape([1 if dim == 1 else next(lengths) for dim in after])


def _restates_expand(reshape: ir.Node, facts: Facts) -> bool:
    """Whether it asks for the same sizes as the Expand before it, and so fails or does nothing."""
    expand = nodes.operand(reshape).producer()
    if expand is None or nodes.op(expand) != "Expand":
        return False
    asked = facts.entries(expand.inputs[1])
    return asked is not None and tuple(asked.flat) == facts.shape(reshape.outputs[0])
