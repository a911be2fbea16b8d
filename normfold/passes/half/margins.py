"""How many times its measured peak each tensor may reach on other inputs, by what makes it."""

import math
from typing import NamedTuple

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import dims, shapes
from normfold.io.tensors import LARGEST_HALF
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.passes.half.bounds import Bounds
from normfold.passes.half.causes import Cause
from normfold.passes.half.flow import HEADROOM, Flow
from normfold.passes.half.origins import Origin
from normfold.passes.half.ranges import Ranges
from normfold.passes.half.regions import LEAST_HEADROOM
from normfold.passes.half.resolution import Resolution

_GROWING = (Cause.OPEN_SUM, Cause.COUNT)  # These grow with open sizes, behind a layer too.


class Margin(NamedTuple):
    """A factor, and what makes it so large."""

    factor: float
    cause: Cause


_USUAL = Margin(HEADROOM, Cause.RANGE)


class Margins:
    """An infinite one ends at a norm, a quotient or a bounded op."""

    def __init__(self, flow: Flow, ranges: Ranges, bounds: Bounds, resolution: Resolution) -> None:
        self._flow, self._ranges, self._bounds, self._resolution = flow, ranges, bounds, resolution
        self._found: dict[ir.Value, Margin] = {}
        for node in flow.active:
            self._found |= {v: self._own(node, v) or self._passed(node, v) for v in node.outputs}

    def __getitem__(self, value: ir.Value) -> Margin:
        margin = self._found.get(value, _USUAL)
        is_harmless = value in self._resolution.saturated and margin.cause is Cause.SQUARE
        return Margin(LEAST_HEADROOM, Cause.RANGE) if is_harmless else margin

    def _own(self, node: ir.Node, value: ir.Value) -> Margin | None:
        resolution = self._resolution
        if self._sums_an_open_axis(node):
            return Margin(math.inf, Cause.OPEN_SUM)
        if nodes.op(node) == "Exp":
            return Margin(math.inf, Cause.EXPONENTIAL)
        if self._counts(node, value):
            return Margin(math.inf, Cause.COUNT)
        is_faint = resolution.needed.get(value) is Cause.FAINT
        if is_faint and self._flow.is_layer(node) and resolution.origins[value] is Origin.FILTERED:
            return Margin(math.inf, Cause.FAINT)  # A spectrum is as loud as the caller's signal.
        return None

    def _passed(self, node: ir.Node, value: ir.Value) -> Margin:
        flow, kind = self._flow, nodes.op(node)
        read = [self._found.get(v, _USUAL) for v in flow.sources(value) if flow.is_float(v)]
        margin = max(read, key=lambda margin: margin.factor, default=_USUAL)
        power = flow.power(node)
        if power is not None and power > 0 and margin.factor < math.inf:
            factor = min(margin.factor, LARGEST_HALF) ** min(power, 4)
            return Margin(max(factor, HEADROOM), Cause.SQUARE if margin is _USUAL else margin.cause)
        if flow.terms(node) is not None:
            is_filtered = self._resolution.origins[value] is Origin.FILTERED
            goes_on = margin.cause in _GROWING or (margin.cause is Cause.FAINT and is_filtered)
            return margin if goes_on else _USUAL
        record = table.of(node)
        keeps_size = (
            record.scaled or Trait.SUMS in record or kind in ("Mul", "Div", "If", "Sqrt", "Pow")
        )
        return margin if keeps_size and not self._cancels(node, read) else _USUAL

    def _cancels(self, node: ir.Node, read: list[Margin]) -> bool:
        """Whether an unbounded size goes: in a ratio, a distance, or a count over its limit."""
        flow, kind = self._flow, nodes.op(node)
        are_counts = [margin.cause is Cause.COUNT for margin in read]
        if kind == "Div":
            return not flow.is_fixed(node, 1) or any(are_counts[:1])
        makers = filter(None, (value.producer() for value in flow.floats(node)))
        by_a_reciprocal = kind == "Mul" and any((flow.power(maker) or 0) < 0 for maker in makers)
        return by_a_reciprocal or (kind == "Sub" and all(are_counts))

    def _sums_an_open_axis(self, node: ir.Node) -> bool:
        facts = self._flow.facts
        if (terms := self._flow.terms(node)) is not None:
            is_mean = not self._bounds.shares.isdisjoint(node.inputs)
            return not (isinstance(terms, int) or is_mean or self._selects(node))
        if Trait.SUMS not in table.of(node):
            return nodes.attribute(node, "reduction") in ("add", "mul")  # Of a Scatter.
        if (shape := facts.shape(nodes.operand(node))) is None:
            return True
        if node.op_type == "CumSum":
            axes = facts.ints(node, "axis", 1)
        else:
            axes = shapes.reduced_axes(node, len(shape), facts)
        return axes is None or dims.static(shape[axis] for axis in axes) is None

    def _selects(self, product: ir.Node) -> bool:
        """Whether zeros and ones only pick rows, as in an alignment: no sum passed its terms."""
        *read, result = map(self._ranges.get, (*nodes.operands(product), product.outputs[0]))
        sizes = list(filter(None, read))
        if result is None or not any(size.is_binary for size in sizes):
            return False
        return any(result.peak <= size.peak for size in sizes if not size.is_binary)

    def _counts(self, node: ir.Node, value: ir.Value) -> bool:
        """Whether it makes floats of sizes, ids or positions, which have no limit."""
        if Trait.CAST not in table.of(node):
            return nodes.op(node) == "Range"
        dtype, size = self._flow.facts.dtype(nodes.operand(node)), self._ranges.get(value)
        is_wide_integer = dtype is not None and dtype.is_integer() and dtype.itemsize > 2
        return is_wide_integer and size is not None and not size.is_binary
