"""Which nodes of constants may be replaced by their result."""

import math

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.io import tensors

# onnx's reference evaluator gives these their meaning in every opset, in bounded time. Norms are
# left to the pass that reports them, and quantizers stay for the runtime to find.
_FOLDABLE = (
    nodes.LAYOUT_OPS
    | nodes.ARITHMETIC
    | nodes.COMPARISONS
    | nodes.REDUCTIONS
    | nodes.UNARY_OPS
    | {"Cast", "Pow", "Max", "Min", "Mod", "Where", "And", "Or", "Xor", "Sign", "Round", "MatMul"}
    | {"Concat", "Slice", "Gather", "GatherND", "ScatterND", "Expand", "Tile", "Trilu", "CumSum"}
    | {"ConstantOfShape", "Range"}
)
_SETTLED_OPSET = 13  # Before it Softmax and Resize meant something else.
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
        kind = nodes.op(node)
        if kind not in ("Softmax", "Resize") or self._opset < _SETTLED_OPSET:
            return kind in _FOLDABLE
        return kind == "Softmax" or (size <= _MAX_RESIZED and _is_flat(nodes.operand(node)))


def _is_flat(value: ir.Value) -> bool:
    """Runtimes round a Resize's positions in their own ways, which a mask of ones does not show."""
    assert value.const_value is not None
    return len(np.unique(tensors.read(value.const_value))) == 1


def _unpacks_a_weight(node: ir.Node) -> bool:
    source = nodes.operand(node).const_value
    if node.op_type != "Cast" or source is None or source.dtype == ir.DataType.BOOL:
        return False
    return source.dtype.bitwidth <= 8 and source.size > 1
