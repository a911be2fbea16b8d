"""What a tensor can reach on any input, as far as the weights tell."""

import math

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.passes.half.flow import Flow
from normfold.passes.half.ranges import Ranges

_NO_LARGER = {"Gelu", "HardSwish", "Swish", "Mish", "FastGelu", "QuickGelu"}
_GROWING = {"Resize", "PRelu", "LeakyRelu", "Dropout"}


class Bounds:
    """A norm bounds its result whatever it is given, and the layers behind it carry that on."""

    def __init__(self, flow: Flow, ranges: Ranges) -> None:
        self._flow, self._ranges = flow, ranges
        self._found: dict[ir.Value, float] = {}
        self.shares: set[ir.Value] = set()  # A Softmax's results, moved about or masked.
        for node in flow.active:
            if flow.is_float(result := node.outputs[0]):
                bound = self._through(node)
                self._found[result] = math.inf if math.isnan(bound) else bound
                if node.op_type == "Split":
                    self._found |= dict.fromkeys(node.outputs, bound)
                if self._gives_shares(node):
                    self.shares.update(node.outputs)

    def __getitem__(self, value: ir.Value | None) -> float:
        if value is None:
            return 0
        size = None if value in self._flow.dynamic else self._ranges.get(value)
        return self._found.get(value, math.inf) if size is None else size.peak

    def _gives_shares(self, node: ir.Node) -> bool:
        passes_on = Trait.MOVES | Trait.CAST in table.of(node) or node.op_type in ("Mul", "Dropout")
        read = self._flow.floats(node)
        return node.op_type == "Softmax" or (passes_on and not self.shares.isdisjoint(read))

    def _through(self, node: ir.Node) -> float:
        kind, record, flow = nodes.op(node), table.of(node), self._flow
        if record.bounds and math.isfinite(record.bounds[1]):
            return max(map(abs, record.bounds))
        if node.op_type in _NO_LARGER and not node.inputs[1:]:
            return self[node.inputs[0]]
        if Trait.NORM in record:
            return self._of_norm(node)
        if kind == "Mul":
            return self[node.inputs[0]] * self[node.inputs[1]]
        if (power := flow.power(node)) and power > 0 and Trait.SUMS not in record:
            return float(min(self[node.inputs[0]], 2.0**32) ** min(power, 16))
        if kind in nodes.LINEAR_OPS:
            return self._of_product(node)
        if not record.scaled or Trait.SUMS in record or kind in _GROWING:
            return math.inf
        if kind == "Clip" and None not in (ends := flow.facts.clip_bounds(node)):
            return min(max(abs(end or 0) for end in ends), self[node.inputs[0]] + abs(ends[0] or 0))
        passed = [self[value] for index, value in enumerate(node.inputs) if index in record.scaled]
        if nodes.attribute(node, "reduction", "none") != "none":
            return math.inf
        return sum(passed) if kind in ("Add", "Sub", "Sum") else max(passed)

    def _of_norm(self, node: ir.Node) -> float:
        record = table.of(node)
        if (
            record.norm not in ("LayerNorm", "RMSNorm")
            or not record.expansion
            or not record.weights
        ):
            return math.inf
        gain, shift = (nodes.optional_operand(node, index) for index in record.weights)
        shape = dims.static(self._flow.facts.shape(gain)) if gain is not None else None
        length = math.prod(shape or ())
        return math.sqrt(length) * self[gain] + self[shift] if length > 1 else math.inf

    def _of_product(self, node: ir.Node) -> float:
        first, second, *bias = (self[value] for value in node.inputs)
        if node.op_type == "MatMul" and nodes.op(nodes.operand(node).producer()) == "Softmax":
            return second
        terms = self._flow.terms(node)
        factor = max(abs(nodes.attribute(node, name, 1)) for name in ("alpha", "beta"))
        return factor * (first * second * terms + sum(bias)) if isinstance(terms, int) else math.inf
