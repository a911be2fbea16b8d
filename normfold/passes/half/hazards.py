"""Which nodes float16 is not shown to be safe for, in range and in resolution."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import dims, shapes
from normfold.io import tensors
from normfold.io.tensors import LARGEST_HALF, SMALLEST_HALF
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.passes.half import constants, fills
from normfold.passes.half.bounds import Bounds
from normfold.passes.half.causes import Cause
from normfold.passes.half.flow import Flow
from normfold.passes.half.ranges import Ranges
from normfold.passes.half.regions import HEADROOM, LEAST_HEADROOM
from normfold.passes.half.resolution import Resolution

_LARGEST_OFFSET = 64  # Beside this, float16 has steps of 1/16, and a trained layer's unit is 1.
_BOUNDING = ("Clip", "Min", "Max")  # A constant of theirs that is out of range stands for none.


class _Margin(NamedTuple):
    """How many times its measured peak a tensor may reach, and what makes it so."""

    factor: float
    cause: Cause


_USUAL = _Margin(HEADROOM, Cause.RANGE)


class Hazards:
    """A tensor is safe in range if it is bounded, or if its peak leaves room for its margin."""

    def __init__(self, flow: Flow, ranges: Ranges, *, has_half_ports: bool) -> None:
        self._flow, self._ranges, self._facts = flow, ranges, flow.facts
        self._filled = fills.reach(fills.found(flow, ranges))
        self._bounds = Bounds(flow, ranges)
        self.resolution = Resolution(flow, self._filled, has_half_ports=has_half_ports)
        self._margins: dict[ir.Value, _Margin] = {}
        for node in flow.active:
            self._margins |= {value: self._margin(node, value) for value in node.outputs}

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
        if self.expects_large_inputs(node):
            return Cause.INPUT
        return None if _has_half_form(node, flow) else Cause.NO_FORM

    def of_value(self, value: ir.Value) -> Cause | None:
        if (size := self._ranges.get(value)) is None:
            return Cause.UNMEASURED
        margin = self._margins.get(value, _USUAL)
        peak = size.unfilled if value in self._filled else size.peak
        if value in self.resolution.saturated and margin.cause is Cause.SQUARE:
            margin = _Margin(LEAST_HEADROOM, Cause.RANGE)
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

    def expects_large_inputs(self, node: ir.Node) -> bool:
        """Whether a first layer's own constants tell of inputs that are huge, or far from zero.

        A scaler that was folded into it leaves a large bias, or tiny weights for some input.
        """
        flow = self._flow
        if nodes.op(node) not in nodes.LINEAR_OPS or node.inputs[0] not in self.resolution.inputs:
            return False
        bias = flow.bias(node)
        offset = 0 if bias in flow.dynamic else self._bounds[bias]
        is_mostly_bias = offset > max(_LARGEST_OFFSET, self._ranges[node.outputs[0]].peak / 2)
        return is_mostly_bias or offset + HEADROOM > LARGEST_HALF * _least_gain(node)

    def _margin(self, node: ir.Node, value: ir.Value) -> _Margin:
        flow, record, kind = self._flow, table.of(node), nodes.op(node)
        sources = [source for source in flow.sources(value) if source in flow.dynamic]
        margins = (self._margins.get(source, _USUAL) for source in filter(flow.is_float, sources))
        margin = max(margins, key=lambda margin: margin.factor, default=_USUAL)
        if self._sums_an_open_axis(node):
            return _Margin(math.inf, Cause.OPEN_SUM)
        if kind == "Exp":
            return _Margin(math.inf, Cause.EXPONENTIAL)
        if self._counts(node, value):
            return _Margin(math.inf, Cause.COUNT)
        power = flow.power(node)
        if power is not None and power > 0:
            cause = Cause.SQUARE if margin is _USUAL else margin.cause
            factor = min(margin.factor, LARGEST_HALF) ** min(power, 4)
            return _Margin(max(factor, HEADROOM), cause) if margin.factor < math.inf else margin
        is_quotient = (kind == "Div" and not flow.is_fixed(node, 1)) or self._is_reciprocal(node)
        keeps_size = record.scaled or kind in ("Mul", "Div", "If")
        return margin if keeps_size and not is_quotient else _USUAL

    def _is_reciprocal(self, node: ir.Node) -> bool:
        """Whether it multiplies by one, so that an unbounded size cancels as in a division."""
        makers = (value.producer() for value in self._flow.floats(node))
        powers = (self._flow.power(maker) for maker in makers if maker is not None)
        return node.op_type == "Mul" and any((power or 0) < 0 for power in powers)

    def _sums_an_open_axis(self, node: ir.Node) -> bool:
        if (terms := self._flow.terms(node)) is not None:
            is_mean = not self._bounds.shares.isdisjoint(node.inputs)
            return not (isinstance(terms, int) or is_mean or self._selects(node))
        if Trait.SUMS not in table.of(node):
            return False
        if (shape := self._facts.shape(nodes.operand(node))) is None:
            return True
        if node.op_type == "CumSum":
            axes = self._facts.ints(node, "axis", 1)
        else:
            axes = shapes.reduced_axes(node, len(shape), self._facts)
        return axes is None or dims.static(shape[axis] for axis in axes) is None

    def _selects(self, product: ir.Node) -> bool:
        """Whether zeros and ones only pick rows, as in an alignment: no sum passed its terms."""
        *read, result = map(self._ranges.get, (*nodes.operands(product), product.outputs[0]))
        sizes = list(filter(None, read))
        is_bounded = result is not None and any(
            result.peak <= s.peak for s in sizes if not s.is_binary
        )
        return is_bounded and any(size.is_binary for size in sizes)

    def _counts(self, node: ir.Node, value: ir.Value) -> bool:
        """Whether it makes floats of sizes, ids or positions, which have no limit."""
        source = nodes.optional_operand(node, 0)
        dtype = self._facts.dtype(source) if source is not None else None
        if nodes.op(node) == "Range":
            return True
        if Trait.CAST not in table.of(node) or dtype is None or not dtype.is_integer():
            return False
        size = self._ranges.get(value)
        return dtype.itemsize > 2 and size is not None and not size.is_binary


def _least_gain(layer: ir.Node) -> float:
    """The largest weight of the input channel whose weights are the smallest."""
    tensor = constants.held_by(nodes.operand(layer, 1))
    if tensor is None or len(tensor.shape) < 2 or not tensor.size:
        return math.inf
    axis = 1 if layer.op_type == "Conv" or nodes.attribute(layer, "transB") else 0
    others = tuple(at for at in range(len(tensor.shape)) if at != axis)
    parts = [np.abs(piece).max(others) for _, piece in tensors.exact_pieces(tensor)]
    gains = np.max(parts, 0) if axis else np.concatenate(parts)
    return float(gains.min(where=gains > 0, initial=math.inf))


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
    is_typed = all(map(flow.facts.dtype, (*operands, node.outputs[0])))
    has_form = Trait.FLOAT16 in table.of(node) or node.op_type == "SimplifiedLayerNormalization"
    return (
        has_form and is_typed and not is_quantized and _takes_halves(node.op_type, flow.facts.opset)
    )


@cache
def _takes_halves(op_type: str, opset: int) -> bool:
    """Some ops do only from a later opset on."""
    if not onnx.defs.has(op_type, opset):
        return True
    kinds = onnx.defs.get_schema(op_type, opset).type_constraints
    return any("tensor(float16)" in kind.allowed_type_strs for kind in kinds)
