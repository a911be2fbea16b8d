"""Where to start looking for a norm, and which tensors might be its input."""

from collections import deque
from itertools import islice

import onnx_ir as ir

from normfold.analysis.norms.transfers import MEANS, SUMS, TRANSFERS
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.io import tensors
from normfold.ops import table
from normfold.ops.record import Trait

_SEARCHED_NODES = 48  # Looking for the reductions behind a root; no spelling has more.
_MAX_PEELED = 8  # Casts, reshapes and scalings in a row that are looked through.
_MAX_VIEWS = 6  # Each is tried as the input of the norm.
_PEELED = nodes.CASTS | nodes.LAYOUT_OPS | {"Add", "Mul", "Div", "Neg", "Expand", "Tile"}


def is_root_op(node: ir.Node, facts: Facts) -> bool:
    kind = nodes.op(node)
    return kind in ("Sqrt", "ReduceL2") or (
        kind == "Pow" and facts.scalar(node.inputs[1]) in (0.5, -0.5)
    )


def is_anchor(node: ir.Node, facts: Facts) -> bool:
    """Whether to look for a norm here: at a square root, or at a fused op that may be a part."""
    kind = nodes.op(node)
    if kind in nodes.FUSED_NORMS:
        before = nodes.origin(nodes.operand(node), nodes.CASTS).producer()
        if kind == "RMSNormalization" and nodes.op(before) == "Sub":
            return True  # It may be part of a LayerNorm.
        return kind != "GroupNormalization" and nodes.op(before) in nodes.RESHAPES
    if kind == "BatchNormalization" and nodes.is_training(node):
        return nodes.op(nodes.operand(node).producer()) in nodes.RESHAPES
    if kind == "BatchNormalization":
        variance = nodes.operand(node, 4)
        return facts.is_activation(variance) and nodes.op(variance.producer()) in TRANSFERS
    return is_root_op(node, facts) and facts.is_activation(node.outputs[0])


def candidates(anchor: ir.Node, facts: Facts) -> list[ir.Value]:
    """Tensors that may be x, likeliest first.

    What is centred comes before the result of centring it, so that no LayerNorm is taken for an
    RMSNorm of its own centred input.
    """
    plain: list[ir.Value] = []
    squared: list[ir.Value] = []
    for reduction in _nearest_reductions(anchor, facts):
        value = nodes.operand(reduction)
        if reduction.op_type in ("ReduceSumSquare", "ReduceL2", "RMSNormalization"):
            squared.append(value)
        elif reduction.op_type in MEANS | SUMS and (base := _base_of_square(value, facts)):
            squared.append(base)
        else:
            plain.append(_unscaled(value, facts))
    averaged = (_averaged(_upstream_views(value, facts)[0], facts) for value in (*squared, *plain))
    unscaled = (_unscaled(value, facts) for value in squared[:1])
    bases = dict.fromkeys([*filter(None, averaged), *plain[:2], *squared[:2], *unscaled])
    return list(dict.fromkeys(view for base in bases for view in _upstream_views(base, facts)))


def _nearest_reductions(anchor: ir.Node, facts: Facts) -> list[ir.Node]:
    if nodes.is_training(anchor):
        return [anchor]
    found = []
    pending, seen = deque([anchor]), {anchor}
    while pending and len(seen) < _SEARCHED_NODES:
        node = pending.popleft()
        inputs = nodes.data_operands(node)
        if node.op_type in MEANS | SUMS | nodes.FUSED_NORMS and not _continues_reduction(node):
            found.append(node)
            continue
        if node.op_type == "BatchNormalization":
            inputs = inputs[3:]
        for value in filter(facts.is_activation, inputs):
            source = value.producer()
            if source is not None and source not in seen and nodes.op(source) in TRANSFERS:
                seen.add(source)
                pending.append(source)
    return [node for node in found if node is anchor or node.op_type not in nodes.FUSED_NORMS]


def _continues_reduction(node: ir.Node) -> bool:
    value = nodes.operand(node)
    follows = nodes.op(value.producer()) in MEANS | SUMS and nodes.sole_reader(value) is node
    return follows and node.op_type in ("ReduceSum", *MEANS)


def _source(value: ir.Value, facts: Facts) -> ir.Node | None:
    """The node behind a value, past those that only cast, rearrange, scale or shift one tensor."""
    for _ in range(_MAX_PEELED):
        node = value.producer()
        if node is None or nodes.op(node) not in _PEELED:
            break
        active = list(filter(facts.is_activation, nodes.data_operands(node)))
        if len(active) != 1:
            break
        value = active[0]
    return value.producer()


def _base_of_square(value: ir.Value, facts: Facts) -> ir.Value | None:
    node = _source(value, facts)
    kind = nodes.op(node)
    if node is None or not (kind == "Mul" or (kind == "Pow" and facts.scalar(node.inputs[1]) == 2)):
        return None
    # In c·x or c·c with c computed twice, a centred operand leads to x.
    inputs = list(filter(facts.is_activation, nodes.operands(node)))
    centred = next((item for item in inputs if _averaged(item, facts)), None)
    ends = [_upstream_views(item, facts)[0] for item in inputs]
    if not inputs or (centred is None and not nodes.are_twins(ends[0], ends[-1])):
        return None
    base = centred or inputs[0]
    source = base.producer()
    return nodes.operand(source) if source is not None and nodes.op(source) == "Abs" else base


def _averaged(value: ir.Value, facts: Facts) -> ir.Value | None:
    """If the value is a tensor less some mean, the tensor that is averaged."""
    node = _source(value, facts)
    if node is not None and nodes.op(node) == "Where":
        node = nodes.operand(node, 2).producer()
    if node is None or nodes.op(node) not in ("Sub", "Add", "Sum"):
        return None
    for item in reversed(nodes.operands(node)):
        mean = _source(item, facts)
        while mean is not None and nodes.op(mean) in MEANS | SUMS:
            if not _continues_reduction(mean):
                return _unscaled(nodes.operand(mean), facts)
            mean = nodes.operand(mean).producer()
    return None


def _unscaled(value: ir.Value, facts: Facts) -> ir.Value:
    """The x of Sum(x / N)."""
    node = value.producer()
    if node is None or nodes.op(node) not in ("Mul", "Div") or nodes.sole_reader(value) is None:
        return value
    active = list(filter(facts.is_activation, nodes.operands(node)))
    return active[0] if len(active) == 1 else value


def _upstream_views(value: ir.Value, facts: Facts) -> list[ir.Value]:
    """The same numbers in other layouts and narrower types, furthest upstream first."""
    views = [value]
    for source in islice(nodes.upstream(value, nodes.LAYOUT_OPS | nodes.CASTS), 1, _MAX_VIEWS):
        if not tensors.holds(facts.dtype(views[-1]), facts.dtype(source)):
            break
        # Converters know a recurrent layer only with the Squeeze that its exporter put behind it.
        if (maker := source.producer()) is not None and Trait.RECURRENT in table.of(maker):
            break
        views.append(source)
    return views[::-1]
