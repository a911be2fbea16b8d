"""Write a node as its op's expansion in standard ops."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Operand, constant, make, mean_over
from normfold.io import tensors
from normfold.ops import table
from normfold.remarks import Reason, Refusal


def expanded(node: ir.Node, facts: Facts, opset: int | None = None) -> dict[ir.Value, Operand]:
    """The results of a patch, for the model's opset unless another is given."""
    expansion = table.of(node).expansion
    assert expansion is not None
    pairs = list(zip(node.outputs, expansion(_Builder(node, facts, opset or facts.opset))))
    if any(new is None and nodes.is_used(old) for old, new in pairs):
        raise Refusal(Reason.STATISTICS_IN_USE, "the model reads statistics that it gives out")
    return {
        old: new for old, new in pairs if new and (old is node.outputs[0] or nodes.is_used(old))
    }


class _Builder:
    """Answers an expansion from the facts, and gives it the steps of a patch."""

    def __init__(self, node: ir.Node, facts: Facts, opset: int) -> None:
        self._node, self._facts, self.opset = node, facts, opset

    @property
    def epsilon(self) -> float:
        return nodes.epsilon(self._node)

    def input(self, index: int) -> ir.Value | None:
        return nodes.optional_operand(self._node, index)

    def attribute(self, name: str, default: Any = None) -> Any:
        return nodes.attribute(self._node, name, default)

    def dtype(self, index: int = 0) -> ir.DataType:
        dtype = self._facts.dtype(nodes.operand(self._node, index))
        if dtype is None or dtype not in tensors.FLOAT_TYPES:
            raise self._unknown("type", index)
        return dtype

    def result_type(self) -> ir.DataType:
        return self._facts.dtype(self._node.outputs[0]) or self.dtype()

    def rank(self, index: int = 0) -> int:
        if (rank := self._facts.rank(nodes.operand(self._node, index))) is None:
            raise self._unknown("rank", index)
        return rank

    def make(self, op_type: str, *inputs: Operand, **attributes: Any) -> Operand:
        return make(op_type, *inputs, **attributes)

    def constant(self, values: float | Sequence[float], dtype: ir.DataType) -> Operand:
        return constant(values, dtype)

    def mean(self, x: Operand, axes: Sequence[int]) -> Operand:
        return mean_over(x, axes, self.opset)

    def _unknown(self, what: str, index: int) -> Refusal:
        name = nodes.operand(self._node, index).name
        return Refusal(Reason.SHAPE_UNKNOWN, f"the {what} of '{name}' cannot be worked out")
