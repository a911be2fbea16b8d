"""Which nodes of constants may be replaced by their result."""

import math

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.io import tensors

# onnx's reference evaluator gives these their meaning in every opset, in bounded time. Norms are
# left to the pass that reports them, and quantizers stay for the runtime to find.
_MOVES = nodes.LAYOUT_OPS | {
    *("Cast", "Concat", "Slice", "Gather", "GatherND", "Expand", "Tile", "Trilu", "Where"),
    *("Neg", "ConstantOfShape"),
}
_COMPUTES = (
    nodes.ARITHMETIC
    | nodes.COMPARISONS
    | nodes.REDUCTIONS
    | nodes.UNARY_OPS
    | {"Pow", "Max", "Min", "Mod", "And", "Or", "Xor", "Sign", "Round", "MatMul", "CumSum"}
    | {"Range", "ScatterND"}
)
_SETTLED_OPSET = 13  # Before it Softmax and Resize meant something else.
_NO_END = 2**31 - 1  # onnxruntime reads this end of a backward Slice as "to the start".
_MAX_RESIZED = 1024  # The evaluator resizes element by element.
_GROWTH = 0.005  # Of the file.
_LEAST_BYTES = 1024  # So that a tiny model's lists of sizes are folded too.
_MAX_ELEMENTS = 1 << 20  # Of one operand or result. Larger weights stay on disk.


class Allowance:
    """The bytes by which stored results may still outgrow what they replace."""

    def __init__(self, model_bytes: int, opset: int) -> None:
        self._opset = opset
        self._bytes = max(_LEAST_BYTES, _GROWTH * model_bytes)

    def admits(self, node: ir.Node) -> bool:
        """Asked once for each node whose inputs are all stored, just before it is folded."""
        result = node.outputs[0]
        shape = dims.static(result.shape) if result.shape is not None else None  # type: ignore[arg-type]
        if shape is None or result.dtype is None:
            return False
        operands = {v: v.const_value for v in nodes.operands(node) if v.const_value is not None}
        if max([math.prod(shape), *(tensor.size for tensor in operands.values())]) > _MAX_ELEMENTS:
            return False
        if result.dtype.is_string() or any(t.dtype.is_string() for t in operands.values()):
            return False
        if not self._is_evaluated_right(node, math.prod(shape)) or _unpacks_a_weight(node):
            return False
        freed = sum(t.nbytes for value, t in operands.items() if nodes.sole_reader(value) is node)
        growth = math.prod(shape) * result.dtype.itemsize - freed
        if growth > self._bytes:
            return False
        self._bytes -= growth
        return True

    def _is_evaluated_right(self, node: ir.Node, size: int) -> bool:
        kind, is_settled = nodes.op(node), self._opset >= _SETTLED_OPSET
        if kind in _MOVES:
            return not _is_moved_otherwise(node)
        # Between float16 ops a runtime may keep float32, and the evaluator would not.
        if node.outputs[0].dtype in tensors.HALF_TYPES:
            return False
        if kind == "Pow" and node.outputs[0].dtype == ir.DataType.INT64:
            return False  # onnxruntime goes through float64, and the evaluator is exact.
        if kind == "Resize":
            return is_settled and size <= _MAX_RESIZED and _is_flat(nodes.operand(node))
        return kind in _COMPUTES or (kind == "Softmax" and is_settled)


def _is_moved_otherwise(node: ir.Node) -> bool:
    """The corners in which the evaluator and the runtimes part."""
    if node.op_type in ("Squeeze", "Unsqueeze"):
        axes = list(nodes.attribute(node, "axes", ()))
        return len(axes) > 1 and (axes != sorted(axes) or axes[0] < 0)
    if node.op_type != "Slice" or nodes.optional_operand(node, 4) is None:
        return False
    starts, ends, steps = (_elements(nodes.operand(node, index)) for index in (1, 2, 4))
    is_from_the_end = (starts >= -1) & (ends < _NO_END)
    return bool(((steps < 0) & ~is_from_the_end).any())


def _elements(value: ir.Value) -> tensors.Array:
    assert value.const_value is not None
    return tensors.read(value.const_value)


def _is_flat(value: ir.Value) -> bool:
    """Runtimes round a Resize's positions in their own ways, which a mask of ones does not show."""
    return len(np.unique(_elements(value))) == 1


def _unpacks_a_weight(node: ir.Node) -> bool:
    source = nodes.operand(node).const_value
    if node.op_type != "Cast" or source is None or source.dtype == ir.DataType.BOOL:
        return False
    return source.dtype.bitwidth <= 8 and source.size > 1
