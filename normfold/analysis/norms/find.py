"""Find norms by what they compute: γ·c·(v+ε)^-½ + β, or γ·x·(v+μ²+ε)^-½ + β."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from normfold.analysis import layout as layouts
from normfold.analysis.affine import fragile
from normfold.analysis.layout import Axis, Layout
from normfold.analysis.norms import anchors
from normfold.analysis.norms import polynomial as poly
from normfold.analysis.norms.algebra import Algebra, Parameter, Term
from normfold.analysis.norms.polynomial import Deviation, Polynomial
from normfold.analysis.norms.transfers import TRANSFERS
from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.facts.dims import Dim
from normfold.graph.facts.facts import Facts
from normfold.io import tensors
from normfold.remarks import Reason, Refusal

_MAX_HEADS = 12  # Scales, shifts and layout ops after a norm that may join it.
_STAND_IN_RANK = 4  # For an unknown rank. Any will do, as only the last axis is then allowed.
_ELEMENTWISE = nodes.ARITHMETIC | nodes.UNARY_OPS | nodes.CASTS | {"Pow", "Max"}
_AFTER_A_NORM = nodes.ARITHMETIC | nodes.LAYOUT_OPS | nodes.CASTS | {"Neg"}


@dataclass
class View:
    """The norm's input, in one of the layouts and types in which the graph has it."""

    value: ir.Value
    layout: Layout


@dataclass
class Head:
    """A value that is the normalized input times `scale` plus `shift`, both in parameters only."""

    value: ir.Value
    layout: Layout
    scale: Polynomial
    shift: Polynomial
    deviation: Deviation


@dataclass
class Norm:
    """A set of elements that share statistics, with the values that go in and come out."""

    anchor: ir.Node
    views: list[View]  # The first is furthest upstream.
    heads: list[Head]  # Each is computed from the one before.
    reduced: frozenset[layouts.Factor]
    centred: bool
    epsilon: float
    assumed: dict[Dim, int]
    rank_is_known: bool
    squares_in_float16: bool
    # Columns of the mean (1) and the reciprocal deviation (2), by LayerNormalization's outputs.
    statistics: dict[int, list[View]] = field(default_factory=dict)

    @property
    def is_one_op(self) -> bool:
        """Whether its statistics come from a fused op already."""
        return self.anchor.op_type in nodes.FUSED_NORMS

    def is_reduced(self, axis: Axis) -> bool:
        return bool(axis) and self.reduced.issuperset(axis)

    def is_kept(self, axis: Axis) -> bool:
        return bool(axis) and self.reduced.isdisjoint(axis)

    def is_mixed(self, axis: Axis) -> bool:
        return not self.reduced.issuperset(axis) and not self.reduced.isdisjoint(axis)

    def affine_factors(self) -> set[layouts.Factor]:
        """The factors along which the last head's scale or shift may vary."""
        head = self.heads[-1]
        atoms = poly.atoms(head.scale) | poly.atoms(head.shift)
        return {f for a in atoms if isinstance(a, Parameter) for f in layouts.flat(a.layout)}

    def batch_channel_axis(self, layout: Layout) -> int | None:
        """The one axis left unreduced, if these are statistics of the whole batch."""
        kept = [index for index, axis in enumerate(layout) if axis and not self.is_reduced(axis)]
        spans_batch = self.centred and self.rank_is_known and self.is_reduced(layout[0])
        return kept[0] if spans_batch and len(kept) == 1 and self.is_kept(layout[kept[0]]) else None


@dataclass
class LookAlike:
    """A division by the root of a reduction, which is no norm that an op could stand for."""

    anchor: ir.Node
    refusal: Refusal


def find_norms(facts: Facts) -> Iterator[Norm | LookAlike]:
    found: set[ir.Value] = set()
    explained: set[ir.Value] = set()
    look_alikes = []
    for node in nodes.walk(facts.model.graph):
        if not anchors.is_anchor(node, facts):
            continue
        refusal, candidates = None, anchors.candidates(node, facts)
        centred: set[ir.Value] = set()
        for root in candidates:
            if root in centred:  # An RMSNorm of a centred input is part of a LayerNorm.
                continue
            if facts.dtype(root) not in (None, *tensors.FLOAT_TYPES):
                continue
            algebra = _algebra(root, facts)
            norms = _norms(node, root, algebra)
            refusal = refusal or algebra.refusal
            if norms:
                explained.update(value for value, term in algebra.terms.items() if term)
                yield from (norm for norm in norms if norm.heads[0].value not in found)
                found.update(norm.heads[0].value for norm in norms)
                break
            if algebra.terms.get(node.outputs[0]):
                terms = algebra.terms.items()
                centred.update(v for v, t in terms if t and t.polynomial == poly.atom(poly.CENTRED))
        else:
            if candidates and (refusal or _is_divisor(node)):
                look_alikes.append(LookAlike(node, refusal or _no_norm(candidates[0], facts)))
    yield from (item for item in look_alikes if item.anchor.outputs[0] not in explained)


def _no_norm(root: ir.Value, facts: Facts) -> Refusal:
    if facts.shape(root) is None:
        return Refusal(
            Reason.SHAPE_UNKNOWN,
            f"the rank of '{root.name}' cannot be worked out",
            "declare that tensor's shape in the model",
        )
    return Refusal(
        Reason.NOT_A_NORM,
        "it is not provably (x − mean) / √(variance + ε) or x / √(mean square + ε) "
        "over one set of elements",
    )


def _is_divisor(anchor: ir.Node) -> bool:
    if anchor.op_type not in ("Sqrt", "ReduceL2"):
        return anchor.op_type == "Pow"
    uses = {(nodes.op(node), index) for node, index in anchor.outputs[0].uses()}
    return ("Div", 1) in uses or ("Reciprocal", 0) in uses


def _algebra(root: ir.Value, facts: Facts) -> Algebra:
    if (shape := facts.shape(root)) is None:
        shape = dims.fresh_shape(_STAND_IN_RANK)
    return Algebra(root, shape, facts, TRANSFERS)


def _holds_at_any_rank(algebra: Algebra) -> bool:
    for value in algebra.terms:
        node = value.producer()
        if node is None or algebra.terms[value] is None or value is next(iter(algebra.terms)):
            continue
        if node.op_type in nodes.REDUCTIONS:
            axes = algebra.facts.ints(node, "axes", 1)
            if list(axes or ()) != [-1] or not nodes.keeps_dims(node):
                return False
        elif node.op_type not in _ELEMENTWISE or any(
            (algebra.facts.rank(item) or 0) > 1 for item in nodes.operands(node)
        ):
            return False
    return True


def _norms(anchor: ir.Node, root: ir.Value, algebra: Algebra) -> list[Norm]:
    facts, start = algebra.facts, anchor.outputs[0]
    chains = []
    pending, seen = [start], {start}
    while pending:
        value = pending.pop()
        if (term := algebra.term(value)) is None:
            continue
        if first := _as_head(value, term, root, algebra):
            chains.append(_chain(first, root, algebra))
            continue
        following = [n.outputs[0] for n in nodes.readers(value) if nodes.op(n) in TRANSFERS]
        pending += [item for item in reversed(following) if item not in seen]
        seen.update(following)
    rank_is_known = facts.shape(root) is not None
    if not chains or not (rank_is_known or _holds_at_any_rank(algebra)):
        return []
    views = [
        View(value, layouts.resolved(term.layout))
        for value, term in algebra.terms.items()
        if term and term.polynomial is poly.INPUT and not term.mark and not term.half_reduced
        if tensors.holds(facts.dtype(value), facts.dtype(root)) and _is_whole(term, root, algebra)
    ]
    for head in (head for heads in chains for head in heads):
        head.layout = layouts.resolved(head.layout)
    in_float16 = any(
        term and poly.monomial((poly.CENTRED, 2)) in term.polynomial
        for value, term in algebra.terms.items()
        if facts.dtype(value) == ir.DataType.FLOAT16
    )
    reduced = frozenset(layouts.leaves(algebra.reduced))
    return [
        Norm(
            anchor,
            views,
            heads,
            reduced,
            *heads[0].deviation,
            algebra.assumed,
            rank_is_known,
            in_float16,
            _statistics(heads[0].deviation, algebra),
        )
        for heads in chains
        if views
    ]


def _statistics(deviation: Deviation, algebra: Algebra) -> dict[int, list[View]]:
    wanted = {1: poly.atom(poly.MEAN), 2: {poly.monomial((deviation, -1)): 1.0}}
    columns = [
        (v, t) for v, t in algebra.terms.items() if t and t.layout[1:] == ((),) and not t.mark
    ]
    return {
        position: [View(v, layouts.resolved(t.layout)) for v, t in columns if t.polynomial == own]
        for position, own in wanted.items()
    }


def _chain(first: Head, root: ir.Value, algebra: Algebra) -> list[Head]:
    facts, heads = algebra.facts, [first]
    while len(heads) < _MAX_HEADS and (node := nodes.sole_reader(heads[-1].value)) is not None:
        value, last = node.outputs[0], heads[-1]
        others = [item for item in nodes.data_operands(node) if item is not last.value]
        if fragile.is_guard(node, facts):
            break
        if nodes.op(node) not in _AFTER_A_NORM or not all(
            not facts.is_activation(item) or _could_be_weight(item, facts) for item in others
        ):
            break
        is_no_wider = tensors.holds(facts.dtype(last.value), facts.dtype(value))
        term = algebra.term(value) if is_no_wider else None
        head = _as_head(value, term, root, algebra) if term else None
        if head is None or head.deviation != first.deviation:
            break
        heads.append(head)
    return heads


def _could_be_weight(value: ir.Value, facts: Facts) -> bool:
    shape = dims.static(facts.shape(value))
    is_vector = shape is not None and sum(size != 1 for size in shape) == 1
    return is_vector or facts.unexpanded(value) is not None


def _is_whole(term: Term, root: ir.Value, algebra: Algebra) -> bool:
    """Whether the term has each element of x exactly once."""
    origin = algebra.terms[root]
    assert origin is not None
    return set(layouts.flat(term.layout)) == set(layouts.flat(origin.layout))


def _as_head(value: ir.Value, term: Term, root: ir.Value, algebra: Algebra) -> Head | None:
    deviations = [a for a in poly.atoms(term.polynomial) if isinstance(a, Deviation)]
    if len(deviations) != 1 or term.mark or term.half_reduced:
        return None
    (deviation,) = deviations
    centred, mean = (poly.monomial((x, 1), (deviation, -1)) for x in (poly.CENTRED, poly.MEAN))
    parts: dict[poly.Monomial, Polynomial] = {centred: {}, mean: {}, poly.ONE: {}}
    for powers, weight in term.polynomial.items():
        parameters = frozenset(item for item in powers if isinstance(item[0], Parameter))
        if (part := parts.get(powers - parameters)) is None:
            return None
        part[parameters] = weight
    scale = parts[centred]
    balanced = algebra.arithmetic.equal(parts[mean], {} if deviation.centred else scale)
    if not (scale and balanced and _is_whole(term, root, algebra)):
        return None
    return Head(value, term.layout, scale, parts[poly.ONE], deviation)
