"""Follow the arithmetic that exporters do on shapes, so that a dynamic Reshape can be proved."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.facts.dims import Dim
from normfold.graph.facts.facts import MAX_ENTRIES, Facts
from normfold.io.tensors import Array

_POINTWISE = nodes.ARITHMETIC | nodes.UNARY_OPS | nodes.CASTS | {"Pow", "Max", "Min"}
_WIDE_TYPES = {ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE}


def infer(node: ir.Node, facts: Facts) -> Array | None:
    """The node's output as an object array of Dim, if it is computed from shapes."""
    kind = nodes.op(node)
    if kind in ("Shape", "Size"):
        if (shape := facts.shape(nodes.operand(node))) is None:
            return None
        if kind == "Size":
            return _objects([dims.product(shape)]).reshape(())
        return _objects(shape[nodes.attribute(node, "start") : nodes.attribute(node, "end")])
    if not kind or not any(value in facts.sizes for value in node.inputs):
        return None
    inputs = [facts.entries(value) for value in nodes.data_operands(node)]
    known = [entries for entries in inputs if entries is not None]
    if len(known) < len(inputs):
        return (
            None
            if any(map(facts.is_activation, nodes.data_operands(node)))
            else _unknown(node, facts)
        )
    try:
        result = _compute(node, known, facts)
    except (ValueError, IndexError, TypeError, OverflowError):  # Such a node cannot run either.
        return None
    return result if result is not None and result.size <= MAX_ENTRIES else None


def _compute(node: ir.Node, inputs: list[Array], facts: Facts) -> Array | None:
    kind, first, output = node.op_type, inputs[0], node.outputs[0]
    if kind == "Identity" or (kind in nodes.CASTS and facts.dtype(output) in _WIDE_TYPES):
        return first
    if kind in nodes.RESHAPES:
        shape = dims.static(facts.shape(output))
        return None if shape is None else first.reshape(shape)
    if kind == "Concat":
        return np.concatenate(inputs, nodes.attribute(node, "axis", 0))
    if kind == "Gather" and first.ndim == 1:
        indices = inputs[1].astype(np.int64)
        return first[indices.reshape(-1)].reshape(indices.shape)
    if kind == "Slice" and first.ndim == 1:
        starts, ends = facts.ints(node, "starts", 1), facts.ints(node, "ends", 2)
        steps = facts.ints(node, "steps", 4)
        if not starts or not ends or steps is None:
            return None
        return first[starts[0] : ends[0] : steps[0] if steps else 1]
    if kind == "ReduceProd" and first.ndim == 1 and not any(item is None for item in first):
        shape = dims.static(facts.shape(output))
        return None if shape is None else _objects([dims.product(first)]).reshape(shape)
    exact = kind != "Div" or facts.dtype(output) in (ir.DataType.INT32, ir.DataType.INT64)
    if kind in _ELEMENTWISE and exact:
        arrays = np.broadcast_arrays(*inputs)
        rows = zip(*(array.flat for array in arrays))
        results = [None if None in row else _ELEMENTWISE[kind](*row) for row in rows]
        return _objects(results).reshape(arrays[0].shape)
    return _unknown(node, facts)


def _unknown(node: ir.Node, facts: Facts) -> Array | None:
    """Still a function of shapes alone, though not one that a Dim can hold."""
    shape = dims.static(facts.shape(node.outputs[0]))
    is_small = shape is not None and math.prod(shape) <= MAX_ENTRIES
    return np.full(shape or (), None) if is_small and node.op_type in _POINTWISE else None


def _objects(items: Any) -> Array:
    return np.fromiter(items, object, len(items))


def _is_size(dim: Dim) -> bool:
    return dims.parts(dim).coefficient >= 0


def _on_ints(function: Callable[[int, int], int]) -> Callable[[Dim, Dim], Dim | None]:
    return lambda a, b: function(a, b) if isinstance(a, int) and isinstance(b, int) else None


def _add(a: Dim, b: Dim) -> Dim | None:
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    return dims.fresh() if _is_size(a) and _is_size(b) else None


def _divide(a: Dim, b: Dim) -> Dim | None:
    if not (_is_size(a) and _is_size(b)) or b == 0:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    return dims.exact_quotient(a, b) or dims.fresh()


def _equal(a: Dim, b: Dim) -> Dim | None:
    if a == b or (isinstance(a, int) and isinstance(b, int)):
        return int(a == b)
    return 0 if -1 in (a, b) and _is_size(a) != _is_size(b) else None


_ELEMENTWISE: dict[str, Callable[..., Dim | None]] = {
    "Add": _add,
    "Sub": _on_ints(operator.sub),
    "Mul": lambda a, b: dims.product((a, b)),
    "Div": _divide,
    "Equal": _equal,
    "Where": lambda condition, a, b: a if condition else b,
}
