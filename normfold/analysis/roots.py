"""Where to start looking for a norm, and which tensors might be its input."""

from collections import deque

import onnx_ir as ir

from normfold.analysis.transfers import MEANS, SUMS, TRANSFERS
from normfold.graph import nodes, tensors
from normfold.graph.facts import Facts

_SEARCHED_NODES = 48


def is_root_op(node: ir.Node, facts: Facts) -> bool:
    kind = nodes.op(node)
    return kind in ("Sqrt", "ReduceL2") or (
        kind == "Pow" and facts.scalar(node.inputs[1]) in (0.5, -0.5)
    )


def is_anchor(node: ir.Node, facts: Facts) -> bool:
    """Every norm takes a root somewhere, if only inside an op."""
    kind = nodes.op(node)
    if kind in nodes.FUSED_NORMS:
        before = _past_cast(nodes.operand(node)).producer()
        if kind == "RMSNormalization" and nodes.op(before) == "Sub":  # Half of a LayerNorm?
            return True
        return kind != "GroupNormalization" and nodes.op(before) in nodes.RESHAPES
    if kind == "BatchNormalization":
        variance = nodes.operand(node, 4)
        return facts.is_activation(variance) and nodes.op(variance.producer()) in TRANSFERS
    return is_root_op(node, facts) and facts.is_activation(node.outputs[0])


def _past_cast(value: ir.Value) -> ir.Value:
    node = value.producer()
    return nodes.operand(node) if node is not None and nodes.op(node) in nodes.CASTS else value


def candidates(anchor: ir.Node, facts: Facts) -> list[ir.Value]:
    """Candidates for x. What is averaged unsquared comes first, so that no LayerNorm is taken
    for an RMSNorm of its own centred input.
    """
    plain: list[ir.Value] = []
    squared: list[ir.Value] = []
    pending, seen = deque([anchor]), {anchor}
    while pending and len(seen) < _SEARCHED_NODES and not (plain and squared):
        node = pending.popleft()
        if node.op_type in MEANS | SUMS or node.op_type in nodes.FUSED_NORMS:
            base, is_squared = _peel_square(nodes.operand(node), facts)
            if nodes.op(base.producer()) not in MEANS | SUMS:
                squares = node.op_type in ("ReduceSumSquare", "ReduceL2", "RMSNormalization")
                (squared if is_squared or squares else plain).append(base)
                if node.op_type in ("InstanceNormalization", "LayerNormalization"):
                    break
        for value in nodes.data_operands(node):
            source = value.producer()
            if source is None or source in seen or nodes.op(source) not in TRANSFERS:
                continue
            ends_a_norm = source.op_type in nodes.FUSED_NORMS or (
                is_root_op(source, facts) and (plain or squared)
            )
            if facts.is_activation(value) and not ends_a_norm:
                seen.add(source)
                pending.append(source)
    bases = dict.fromkeys([*plain[:2], *squared[:2]])
    return list(dict.fromkeys(view for base in bases for view in _upstream_views(base, facts)))


def _peel_square(value: ir.Value, facts: Facts) -> tuple[ir.Value, bool]:
    """The base of a square, seen through casts, views and constant factors."""
    current = value
    for _ in range(8):
        node = current.producer()
        kind = nodes.op(node)
        if node is None:
            break
        active = [item for item in nodes.data_operands(node) if facts.is_activation(item)]
        if (kind == "Pow" and facts.scalar(node.inputs[1]) == 2) or (kind == "Mul" and active[1:]):
            base = nodes.operand(node)
            source = base.producer()
            return (nodes.operand(source) if source and nodes.op(source) == "Abs" else base), True
        if len(active) != 1 or kind not in nodes.CASTS | nodes.LAYOUT_OPS | {"Mul", "Div"}:
            break
        current = active[0]
    node = value.producer()
    if node is not None and nodes.op(node) in ("Mul", "Div"):  # Sum(x / N), if x has other uses.
        active = [item for item in nodes.operands(node) if facts.is_activation(item)]
        if len(active) == 1 and nodes.sole_reader(value) is not None:
            return active[0], False
    return value, False


def _upstream_views(value: ir.Value, facts: Facts) -> list[ir.Value]:
    views = [value]
    while len(views) < 6 and (node := views[-1].producer()) is not None:
        if nodes.op(node) not in nodes.LAYOUT_OPS | nodes.CASTS:
            break
        source = nodes.operand(node)
        if not tensors.holds(facts.dtype(views[-1]), facts.dtype(source)):
            break
        views.append(source)
    return views[::-1]
