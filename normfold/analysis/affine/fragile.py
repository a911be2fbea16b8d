"""Arithmetic that must stay as it is written, since other rounding would change its meaning."""

import math

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.exactness import Exactness
from normfold.graph.facts.facts import Facts
from normfold.io import tensors
from normfold.ops.record import Trait
from normfold.ops.table import standard_ops

# A last bit more or less moves these ops' results by a whole step.
_STEPS = standard_ops(Trait.COMPARISON | Trait.BREAKS_TIES | Trait.QUANTIZER) | {
    *("Sign", "Mod", "Range", "NonZero", "OneHot", "GridSample", "Unique"),
    *("ThresholdedRelu", "Shrink", "NonMaxSuppression"),
}
# These have no bounded slope, or no result, at some number that no guard keeps them off.
_STEEP = frozenset({"Acos", "Asin", "Acosh", "Atanh", "Tan", "LpNormalization"})
_KEEPS_ZERO = nodes.LAYOUT_OPS | nodes.CASTS | {"Mul", "Neg", "Abs", "Expand", "Relu"}
_GUARD_REACH = 4  # Ops between a guard and the division that it protects.
_TINY_SHIFT = 1e-4  # A number this small is added to keep a value off zero, not as a bias.


def fragile_nodes(facts: Facts) -> set[ir.Node]:
    """Guards against zero, and all that exact values pass through on the way to a step or pole."""
    exactness, found = Exactness(facts), set()
    pending: list[ir.Value] = []
    for node in nodes.walk(facts.model.graph):
        pending += [*_stepped(node, facts), *_poles(node, facts)]
        for body in nodes.bodies(node):  # Values are not followed into a subgraph or out of it.
            pending += [*body.outputs, *nodes.data_operands(node)]
        if is_guard(node, facts):
            found.add(node)
    seen: set[ir.Node] = set()
    while pending:
        value = pending.pop()
        source = value.producer()
        # A sequence has no known type, and neither has what is taken out of it.
        may_be_float = facts.dtype(value) in (None, *tensors.FLOAT_TYPES)
        if source is None or source in seen or not may_be_float:
            continue
        seen.add(source)
        if facts.is_activation(value) and exactness.may_be_exact(value):
            found.add(source)
            # A norm's result is irrational, so how its input was rounded decides nothing.
            if nodes.op(source) not in nodes.FUSED_NORMS:
                pending += nodes.data_operands(source)
    return found


def is_guard(node: ir.Node, facts: Facts) -> bool:
    """Whether the node adds a number that keeps a value off zero, like the ε of x / (n + ε)."""
    if nodes.op(node) not in ("Add", "Sub") or not facts.is_activation(node.outputs[0]):
        return False
    number = next(filter(None, map(facts.scalar, node.inputs)), None)
    if number is None:
        return False
    layer = [node.outputs[0]]
    for _ in range(_GUARD_REACH):
        readers = [reader for value in layer for reader in nodes.readers(value)]
        if any(value in layer for reader in readers for value in _poles(reader, facts)):
            return True
        layer = [reader.outputs[0] for reader in readers if nodes.op(reader) in _KEEPS_ZERO]
    # A learned bias can be as tiny, but is no power of two and has more than two digits.
    is_power_of_two = math.frexp(abs(number))[0] == 0.5
    has_two_digits = math.isclose(number, float(f"{number:.2g}"), rel_tol=1e-6)
    return abs(number) <= _TINY_SHIFT and (is_power_of_two or has_two_digits)


def _stepped(node: ir.Node, facts: Facts) -> list[ir.Value]:
    kind = nodes.op(node)
    if kind in ("Resize", "Upsample"):  # The scales decide the sizes.
        return nodes.operands(node)[1:]
    if kind == "MaxPool":  # Its second result says where the maximum is.
        return nodes.operands(node) if node.outputs[1:] else []
    if kind in _STEEP or (kind == "Pow" and (facts.scalar(node.inputs[1]) or 0) % 1):
        return [nodes.operand(node)]  # A fractional power of a negative number is NaN.
    truncates = kind in nodes.CASTS and facts.dtype(node.outputs[0]) not in tensors.FLOAT_TYPES
    return nodes.data_operands(node) if truncates or kind in _STEPS else []


def _poles(node: ir.Node, facts: Facts) -> list[ir.Value]:
    """The operand near whose zero the node's result has no bounded slope."""
    kind = nodes.op(node)
    if kind == "Div":
        return [nodes.operand(node, 1)]
    is_root = kind == "Pow" and (facts.scalar(node.inputs[1]) or 0) < 1
    has_pole = is_root or kind in ("Reciprocal", "Log", "ReduceLogSum", "Sqrt")
    return [nodes.operand(node)] if has_pole else []
