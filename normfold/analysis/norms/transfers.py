"""What each op does to a term of the algebra. A new spelling of a norm is an entry here."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from normfold.analysis import layout as layouts
from normfold.analysis.layout import Axis
from normfold.analysis.norms import polynomial as poly
from normfold.analysis.norms.algebra import Algebra, Mark, Term, Transfer, count, scalar
from normfold.analysis.norms.polynomial import TooComplex
from normfold.graph import nodes
from normfold.graph.facts import shapes
from normfold.io import tensors
from normfold.remarks import Reason

MEANS = frozenset({"ReduceMean", "GlobalAveragePool"})
SUMS = frozenset({"ReduceSum", "ReduceSumSquare", "ReduceL2"})
_SQUARING = ("ReduceSumSquare", "ReduceL2")


def _rearrange(algebra: Algebra, node: ir.Node) -> Term:
    term = algebra.operand(node, 0, *Mark)
    if (layout := layouts.after(node, term.layout, algebra.facts)) is None:
        raise TooComplex
    return replace(term, layout=layout)


def _repeat(algebra: Algebra, node: ir.Node) -> Term:
    """Expand, and Tile of axes of length 1: a broadcast spelled out."""
    term, shape = algebra.operand(node), algebra.facts.shape(node.outputs[0])
    before = algebra.facts.shape(nodes.operand(node))
    if shape is None or before is None or len(shape) < len(term.layout):
        raise TooComplex
    padding = len(shape) - len(term.layout)
    axes = ((),) * padding + term.layout
    if any(axis and a != b for axis, a, b in zip(axes, (1,) * padding + before, shape)):
        raise TooComplex
    new = layouts.of_shape(shape, free=True)
    return Term(term.polynomial, tuple(old or added for old, added in zip(axes, new)))


def _cast(algebra: Algebra, node: ir.Node) -> Term:
    if algebra.facts.dtype(node.outputs[0]) not in tensors.FLOAT_TYPES:
        raise TooComplex
    return algebra.operand(node, 0, Mark.ABSOLUTE)


def _sum(algebra: Algebra, node: ir.Node) -> Term:
    total = algebra.operand(node)
    for index in range(1, len(node.inputs)):
        total = algebra.add(total, algebra.operand(node, index), -1 if node.op_type == "Sub" else 1)
    return total


def _multiply(algebra: Algebra, node: ir.Node) -> Term:
    marks = [Mark.ABSOLUTE] if node.inputs[0] is node.inputs[1] else []
    return algebra.multiply(algebra.operand(node, 0, *marks), algebra.operand(node, 1, *marks))


def _power(algebra: Algebra, node: ir.Node) -> Term:
    exponent = algebra.operand(node, 1)
    if (number := poly.as_number(exponent.polynomial)) is None:
        raise TooComplex
    base = algebra.operand(node, 0, *([Mark.ABSOLUTE] if number == 2 else []))
    return Term(algebra.power(base, number).polynomial, algebra.joined(base, exponent))


def _absolute(algebra: Algebra, node: ir.Node) -> Term:
    term = algebra.operand(node)
    return term if poly.is_nonnegative(term.polynomial) else replace(term, mark=Mark.ABSOLUTE)


def _clamp(algebra: Algebra, node: ir.Node) -> Term:
    """Max(v, 0) is v: the clamp only guards against rounding."""
    if node.op_type == "Max":
        if len(node.inputs) != 2:
            raise TooComplex
        term, floor = algebra.operand(node, 0), algebra.operand(node, 1)
        if poly.as_number(term.polynomial) is not None:
            term, floor = floor, term
    else:
        term, floor = algebra.operand(node), scalar(0)
        if node.op_type == "Clip":
            low, high = algebra.facts.clip_bounds(node)
            if low is None or high is None or high < 3e38:
                raise TooComplex
            floor = scalar(max(low, -1))
    level = poly.as_number(floor.polynomial)
    is_statistic = poly.CENTRED not in poly.atoms(term.polynomial)
    if level is None or not is_statistic or not poly.is_nonnegative(term.polynomial):
        raise TooComplex
    if level > term.polynomial.get(poly.ONE, 0):
        algebra.refuse(
            Reason.EPSILON_AS_FLOOR,
            "it clamps its divisor at ε instead of adding ε, which no fused op computes",
        )
        raise TooComplex
    return Term(term.polynomial, algebra.joined(term, floor))


def _reduce(algebra: Algebra, node: ir.Node) -> Term:
    term = algebra.operand(node, 0, *([Mark.ABSOLUTE] if node.op_type in _SQUARING else []))
    if (axes := shapes.reduced_axes(node, len(term.layout), algebra.facts)) is None:
        raise TooComplex
    own = tuple(factor for axis in axes for factor in term.layout[axis])
    keep = nodes.keeps_dims(node)
    indexed = enumerate(term.layout)
    layout = tuple(() if i in axes else axis for i, axis in indexed if keep or i not in axes)
    factors = term.half_reduced + own
    if node.op_type in ("ReduceMin", "ReduceMax"):
        algebra.mean(term, factors)
        if not algebra.arithmetic.equal(term.polynomial, poly.INPUT):
            raise TooComplex
        return Term({}, layout, Mark.LEAST if node.op_type == "ReduceMin" else Mark.GREATEST)
    if node.op_type in _SQUARING:
        term = algebra.multiply(term, term)
    if node.op_type in SUMS:
        term = algebra.multiply(term, Term(count(layouts.size(own)), ()))
    following = nodes.op(nodes.sole_reader(node.outputs[0]))
    if node.op_type != "ReduceL2" and following in ("ReduceSum", *MEANS):
        return Term(term.polynomial, layout, half_reduced=factors)
    result = Term(algebra.mean(term, factors), layout)
    return algebra.power(result, 0.5) if node.op_type == "ReduceL2" else result


def _equal(algebra: Algebra, node: ir.Node) -> Term:
    terms = [algebra.operand(node, i, Mark.LEAST, Mark.GREATEST) for i in (0, 1)]
    is_flat = {term.mark for term in terms} == {Mark.LEAST, Mark.GREATEST}
    return Term({}, algebra.joined(*terms), Mark.FLAT if is_flat else Mark.CONDITION)


def _and(algebra: Algebra, node: ir.Node) -> Term:
    terms = [algebra.operand(node, i, Mark.FLAT, Mark.CONDITION) for i in (0, 1)]
    is_flat = any(term.mark is Mark.FLAT for term in terms)
    return Term({}, algebra.joined(*terms), Mark.FLAT if is_flat else Mark.CONDITION)


def _where(algebra: Algebra, node: ir.Node) -> Term:
    """Putting zero where c is zero anyway changes nothing."""
    condition = algebra.operand(node, 0, Mark.FLAT)
    zero, term = algebra.operand(node, 1), algebra.operand(node, 2)
    vanishes = all(dict(m).get(poly.CENTRED, 0) > 0 for m in term.polynomial)
    if condition.mark is not Mark.FLAT or zero.polynomial or not vanishes:
        raise TooComplex
    return Term(term.polynomial, algebra.joined(term, condition, zero))


def _per_channel(algebra: Algebra, node: ir.Node, index: int, rank: int) -> Term:
    term = algebra.operand(node, index)
    if len(term.layout) != 1 or rank < 2:
        raise TooComplex
    # One number for each channel cannot enlarge the result, whatever it was expanded to.
    repeated = algebra.facts.unexpanded(nodes.operand(node, index))
    if repeated is not None and repeated.size == 1 and node.op_type == "BatchNormalization":
        return scalar(float(repeated.item()))
    return Term(term.polynomial, term.layout + ((),) * (rank - 2))


def _fused_norm(algebra: Algebra, node: ir.Node) -> Term:
    kind, term = node.op_type, algebra.operand(node)
    rank, given = len(term.layout), range(1, len(nodes.operands(node)))
    axes: Sequence[Axis]
    if kind == "InstanceNormalization":
        axes, affine = term.layout[2:], [_per_channel(algebra, node, i, rank) for i in given]
    else:
        axes = term.layout[nodes.attribute(node, "axis", -1) :]
        affine = [algebra.operand(node, index) for index in given]
    factors, centre = layouts.flat(tuple(axes)), kind != "RMSNormalization"
    term = algebra.standardize(term, factors, nodes.epsilon(node), centre=centre)
    term = algebra.multiply(term, affine[0])
    return algebra.add(term, affine[1]) if affine[1:] else term


def _batch_norm(algebra: Algebra, node: ir.Node) -> Term:
    """With statistics of x: its own in training mode, or those that the graph computes."""
    term = algebra.operand(node)
    if nodes.is_training(node):
        if any(map(nodes.is_used, node.outputs[1:])) or not nodes.attribute(node, "spatial", 1):
            raise TooComplex
        scale, bias = (_per_channel(algebra, node, index, len(term.layout)) for index in (1, 2))
        factors = layouts.flat(term.layout[:1] + term.layout[2:])
        term = algebra.standardize(term, factors, nodes.epsilon(node), centre=True)
        return algebra.add(algebra.multiply(term, scale), bias)
    if node.inputs[4] not in algebra.terms:
        raise TooComplex
    scale, bias, mean, variance = (
        _per_channel(algebra, node, index, len(term.layout)) for index in range(1, 5)
    )
    inverse = algebra.power(algebra.add(variance, scalar(nodes.epsilon(node))), -0.5)
    standardized = algebra.multiply(algebra.add(term, mean, -1), inverse)
    return algebra.add(algebra.multiply(standardized, scale), bias)


TRANSFERS: dict[str, Transfer] = {
    **dict.fromkeys(nodes.LAYOUT_OPS, _rearrange),
    **dict.fromkeys(nodes.CASTS, _cast),
    **dict.fromkeys(("Expand", "Tile"), _repeat),
    **dict.fromkeys(("Add", "Sub", "Sum"), _sum),
    **dict.fromkeys(("Max", "Relu", "Clip"), _clamp),
    **dict.fromkeys((*MEANS, *SUMS, "ReduceMin", "ReduceMax"), _reduce),
    **dict.fromkeys(nodes.FUSED_NORMS - {"GroupNormalization"}, _fused_norm),
    "BatchNormalization": _batch_norm,
    "Mul": _multiply,
    "Div": lambda a, node: a.multiply(a.operand(node), a.power(a.operand(node, 1), -1)),
    "Neg": lambda a, node: a.multiply(a.operand(node), scalar(-1)),
    "Sqrt": lambda a, node: a.power(a.operand(node), 0.5),
    "Reciprocal": lambda a, node: a.power(a.operand(node), -1),
    "Pow": _power,
    "Abs": _absolute,
    "Equal": _equal,
    "And": _and,
    "Where": _where,
}
