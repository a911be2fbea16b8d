"""Which nodes float16 is not shown to be safe for, in range and in resolution."""

import math
from dataclasses import replace
from functools import cache

import onnx
import onnx_ir as ir

from normfold.analysis.calls import call_of
from normfold.graph import nodes
from normfold.io.tensors import LARGEST_HALF, SMALLEST_HALF
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.passes.half import fills
from normfold.passes.half.bounds import Bounds
from normfold.passes.half.causes import Cause
from normfold.passes.half.flow import Flow
from normfold.passes.half.margins import Margins
from normfold.passes.half.ranges import Ranges
from normfold.passes.half.resolution import Resolution
from normfold.targets.target import Target

_BOUNDING = ("Clip", "Min", "Max")  # A constant of theirs that is out of range stands for none.


class Hazards:
    """A tensor is safe in range if it is bounded, or if its peak leaves room for its margin."""

    def __init__(self, flow: Flow, ranges: Ranges, target: Target, *, has_half_ports: bool) -> None:
        self._flow, self._ranges, self._target = flow, ranges, target
        self._filled = fills.reach(fills.found(flow, ranges))
        self._bounds = Bounds(flow, ranges)
        self.resolution = Resolution(flow, self._filled, has_half_ports=has_half_ports)
        self._margins = Margins(flow, ranges, self._bounds, self.resolution)

    def of_node(self, node: ir.Node) -> Cause | None:
        flow, resolution = self._flow, self.resolution
        results = [value for value in node.outputs if value.name and flow.is_float(value)]
        read = [
            v for i, v in enumerate(node.inputs) if v is not None and is_narrowed(node, i, flow)
        ]
        if not all(value in self._ranges for value in (*read, *results)):
            return Cause.UNMEASURED
        if cause := next(filter(None, map(resolution.needed.get, results)), None):
            return cause
        if node.op_type not in ("Resize", "Upsample") and resolution.exact(node):
            return Cause.EXACT
        if resolution.magnified(node):
            return Cause.FAINT
        causes = (self._of_operand(node, value) for value in read)
        if cause := next(filter(None, (*map(self.of_value, results), *causes)), None):
            return cause
        return None if _has_half_form(node, flow) and self._is_legal(node) else Cause.NO_FORM

    def _is_legal(self, node: ir.Node) -> bool:
        """Whether float16 breaks no further rule of the target."""
        call = call_of(node, self._flow.facts)
        inputs = [
            t._replace(dtype="float16") if t and t.dtype == "float" else t for t in call.inputs
        ]
        broken = self._target.broken_rules
        return broken(replace(call, inputs=inputs)) == broken(call)

    def of_value(self, value: ir.Value) -> Cause | None:
        if (size := self._ranges.get(value)) is None:
            return Cause.UNMEASURED
        margin = self._margins[value]
        peak = size.unfilled if value in self._filled else size.peak
        reach = math.inf if math.isinf(margin.factor) else peak * margin.factor
        if min(reach, self._bounds[value]) > LARGEST_HALF:
            return margin.cause
        return Cause.SMALL if 0 < size.peak < SMALLEST_HALF else None

    def _of_operand(self, node: ir.Node, value: ir.Value) -> Cause | None:
        if value in self._flow.dynamic and not value.is_initializer():
            return self.of_value(value)
        size = self._ranges[value]
        peak = size.unfilled if value in self._filled else size.peak
        if peak > LARGEST_HALF and node.op_type not in _BOUNDING:
            return Cause.RANGE
        # An addend that underflows was too small to matter.
        is_factor = not table.of(node).scaled or node.op_type.startswith("Gather")
        is_weight = is_factor and value in node.inputs[:2]
        return Cause.SMALL if is_weight and 0 < peak < SMALLEST_HALF else None


def is_narrowed(node: ir.Node, index: int, flow: Flow) -> bool:
    """Whether an input is float16 if its node is. Positions and a Resize's empty `roi` are not."""
    value = node.inputs[index]
    is_data = nodes.reads_data(node, index) and index not in table.of(node).exact
    return value is not None and is_data and flow.facts.dtype(value) == ir.DataType.FLOAT


def _has_half_form(node: ir.Node, flow: Flow) -> bool:
    operands = nodes.data_operands(node)
    # A Cast between a DequantizeLinear and its layer would hide that the layer is quantized.
    sources = (nodes.origin(value, nodes.LAYOUT_OPS).producer() for value in operands)
    is_quantized = flow.is_layer(node) and "DequantizeLinear" in map(nodes.op, sources)
    results = filter(nodes.is_used, node.outputs)
    is_typed = all(map(flow.facts.dtype, (*operands, *results)))
    # onnxruntime has no float16 kernel for a Scatter that reduces.
    has_kernel = nodes.attribute(node, "reduction", "none") == "none" and Trait.FLOAT16 in table.of(
        node
    )
    return (
        has_kernel
        and is_typed
        and not is_quantized
        and _takes_halves(nodes.op(node), flow.facts.opset)
    )


@cache
def _takes_halves(op_type: str, opset: int) -> bool:
    """Some ops do only from a later opset on."""
    if not onnx.defs.has(op_type, opset):
        return True
    kinds = onnx.defs.get_schema(op_type, opset).type_constraints
    return any("tensor(float16)" in kind.allowed_type_strs for kind in kinds)
