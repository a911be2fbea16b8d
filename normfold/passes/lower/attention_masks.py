"""Turn all that an attention does to its scores into one bias, as the fused ops take it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from normfold.analysis import layout as layouts
from normfold.analysis.attention.find import Attention, Term
from normfold.analysis.layout import Layout
from normfold.graph import nodes
from normfold.graph.facts.dims import Dim
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Operand, constant, ints, make
from normfold.io import tensors
from normfold.passes.fuse.relayout import relayout
from normfold.passes.lower.arranging import Arranger
from normfold.remarks import Reason, Refusal

_MAX_MASK = 1 << 24  # Elements of a stored mask that are looked at.
_MOVES = nodes.LAYOUT_OPS | {"Expand", "Slice", "Gather"}
# Below these a bias is squeezed. Any score is lost in the rounding of the second.
_DEEP = {ir.DataType.FLOAT16: -(2.0**14), ir.DataType.FLOAT: -(2.0**100)}


class Flags(NamedTuple):
    """0 or 1 for each row of scores."""

    values: Operand
    layout: Layout
    uses: list[Operand]  # What has been made of them.


@dataclass
class Mask:
    """What stands for the terms of an attention. The flags make up for what a bias cannot do."""

    bias: Operand | None = None
    is_causal: bool = False
    reads_scores: Flags | None = None  # 0 where a Where has replaced them all by its fill.
    has_weights: Flags | None = None  # 0 where a guard has made zeros of them all.
    early: list[Operand] = field(default_factory=list)  # Before the layer's own sizes count.
    # For the check: the values that hide a key in each term, and what the terms' open sizes are.
    fills: dict[ir.Value, Sequence[float]] = field(default_factory=dict)
    sizes: dict[Dim, Dim] = field(default_factory=dict)

    def common(self) -> list[Operand | None]:
        """What other layers may compute too, each after all that it is made of."""
        flags = filter(None, (self.reads_scores, self.has_weights))
        return [*self.early, self.bias, *(use for own in flags for use in own.uses)]


def of(
    found: Attention, target: Layout, dtype: ir.DataType, arranger: Arranger, *, has_guard: bool
) -> Mask:
    """`target` has the batch, the heads, the queries and the keys.

    An op that `has_guard` takes −∞, and gives zeros for a row that has nothing else.
    """
    facts = found.sizes.facts
    terms = [term for term in found.terms if not _does_nothing(term, facts)]
    if not terms:
        return Mask()
    if len(terms) == 1 and _is_causal(terms[0], target, facts):
        return Mask(is_causal=True)
    # Exporters have each layer slice one mask to its keys. What is done before that is done once.
    wider = _before_a_cut(terms[0], found) if len(terms) == 1 else None
    terms = terms if wider is None else [replace(terms[0], value=wider)]
    mask = Mask(fills={term.value: _fills(term, facts) for term in _exact(terms, dtype, facts)})

    def cut(x: Operand) -> Operand:
        if wider is None:
            return x
        mask.early.append(x)
        return make("Slice", x, ints([0]), arranger.length(found.positions), ints([-1]))

    owned = [_own_layout(term, found) for term in terms]
    groups = [pieces(group, owned) for group in target]
    split = tuple(axis for group in groups for axis in group)
    joint, given = held(split, owned), () if wider is None else (found.positions,)
    proved = [(*_proved(term, own, found), *given) for term, own in zip(terms, owned)]
    placed = [
        _placed(term.value, own, sure, split, arranger)
        for term, own, sure in zip(terms, owned, proved)
    ]
    bias = _sum(terms, placed, dtype, facts)
    for term, own in zip(terms, owned):
        mask.sizes |= dict(zip(found.sizes.shape(term.value), layouts.shape(own)))

    keys = range(-len(groups[-1]), 0)
    least = sum(_least(term, facts, of_finite=has_guard) for term in terms)
    if least < _DEEP[dtype]:  # Then −∞ is squeezed with the rest.
        least = sum(_least(term, facts) for term in terms)
    if found.is_guarded and least < np.finfo(dtype.numpy()).min:
        # Compared first: a ReduceMax need not give −∞, if it starts from the lowest finite number.
        is_finite = make("Cast", make("Greater", bias, constant(-np.inf, dtype)), to=dtype)
        mask.has_weights = Flags(_most(cut(is_finite), keys, facts), joint[: keys.start], [])
    if any(_may_fill_a_row(term, found) for term in terms):
        filled = held(split, [own for term, own in zip(terms, owned) if term.fill is not None])
        kept = _most(cut(_kept(terms, placed, dtype)), keys, facts)
        mask.reads_scores = Flags(kept, filled[: keys.start], [])
    if least < _DEEP[dtype]:
        mask.early.append(bias := _squeezed(bias, dtype))

    # The kernels broadcast the whole batch and all the heads, and nothing else.
    full = (*held(target[:2], owned), *target[2:])
    wide = held(split, [full])
    sure = [axis for axis in target[:2] if axis in joint] + [a for own in proved for a in own]
    wanted = tuple(() if axis in sure else axis for axis in wide)
    if any(wanted):
        bias = make("Expand", bias, arranger.shape(wanted))
    mask.bias = cut(relayout(bias, wide, full, ()))
    return mask


def _before_a_cut(term: Term, found: Attention) -> ir.Value | None:
    """The tensor of which the term has the first columns, as many as there are keys."""
    node, facts, keys = term.value.producer(), found.sizes.facts, layouts.size(found.positions)
    if node is None or nodes.op(node) != "Slice" or isinstance(keys, int) or found.positions[1:]:
        return None
    wider, ends = nodes.operand(node), facts.entries(nodes.optional_operand(node, 2))
    shape, axes = facts.shape(wider), facts.ints(node, "axes", 3)
    if not shape or shape[-1] == 1 or not axes or ends is None or ends.shape != (1,):
        return None
    starts, steps = facts.ints(node, "starts", 1), facts.ints(node, "steps", 4)
    is_first_columns = axes[0] in (-1, len(shape) - 1) and starts == [0] and steps in ((), [1])
    is_along_keys = layouts.leaves(term.layout[-1]) == found.positions
    has_all = ends[0] is not None and found.sizes.of(ends[0]) == keys
    return wider if is_first_columns and is_along_keys and has_all else None


def _exact(terms: list[Term], dtype: ir.DataType, facts: Facts) -> list[Term]:
    """Those with which a row that is all padding keeps its result.

    If an added mask hides what a Where keeps, the replaced scores count again, and a bias cannot
    replace them. In float16 such a row is only rounding noise in any case.
    """
    replacing = [term for term in terms if term.fill is not None]
    is_mild = any(_least(term, facts) > _DEEP[ir.DataType.FLOAT] for term in replacing)
    added = (term for term in terms if term.fill is None)
    if not is_mild or all(_least(term, facts) > -tensors.MASKED for term in added):
        return terms
    if dtype != ir.DataType.FLOAT16:
        because = "what is added to its scores may be as low as the fill of its Where"
        raise Refusal(Reason.TARGET_LACKS_OP, because)
    return replacing


def _fills(term: Term, facts: Facts) -> Sequence[float]:
    if term.fill is not None:
        return [not term.keeps]
    deepest, finite = _least(term, facts), _least(term, facts, of_finite=True)
    lowest = float(tensors.limits(facts.dtype(term.value) or ir.DataType.FLOAT).min)
    fills = sorted({deepest, max(finite, lowest * abs(term.scale))})
    return [fill / term.scale for fill in fills if fill <= -tensors.MASKED]


def has_terms(found: Attention) -> bool:
    return not all(_does_nothing(term, found.sizes.facts) for term in found.terms)


def held(layout: Layout, holders: list[Layout]) -> Layout:
    """With a size of 1 for each axis of which the holders have no factor."""
    had = {factor for holder in holders for factor in layouts.flat(holder)}
    return tuple(axis if had.intersection(axis) else () for axis in layout)


def _hidden(term: Term, facts: Facts) -> tensors.Array | None:
    """Where a constant mask hides a key. None unless it does nothing anywhere else."""
    if (array := facts.unexpanded(term.value, _MAX_MASK)) is None:
        return None
    if term.fill is not None:
        return np.asarray(array != term.keeps)
    hidden = array.astype(np.float64) * term.scale <= -tensors.MASKED
    return hidden if (hidden | (array == 0)).all() else None


def _does_nothing(term: Term, facts: Facts) -> bool:
    return (hidden := _hidden(term, facts)) is not None and not hidden.any()


def _is_causal(term: Term, target: Layout, facts: Facts) -> bool:
    hidden, last = _hidden(term, facts), layouts.resolved(term.layout)[-2:]
    if hidden is None or last != target[2:] or hidden.shape[-2:] != layouts.shape(last):
        return False
    count, keys = hidden.shape[-2:]
    return count == keys and bool((hidden != np.tri(count, dtype=bool)).all())


def _may_fill_a_row(term: Term, found: Attention) -> bool:
    """In such a row the scores do not count, and they would if the fill were only added to them."""
    if term.fill is None or term.fill * term.scale <= _DEEP[ir.DataType.FLOAT]:
        return False
    hidden = _hidden(term, found.sizes.facts)
    is_alone = sum(other.fill is not None for other in found.terms) == 1
    if hidden is None or not is_alone or layouts.leaves(term.layout[-1]) != found.positions:
        return True
    return bool(np.atleast_1d(hidden).all(-1).any())


def _least(term: Term, facts: Facts, *, of_finite: bool = False) -> float:
    """A bound on what the term adds, which is −∞ if none is known."""
    value = nodes.origin(term.value, _MOVES)
    node = value.producer()
    choices = nodes.operands(node)[1:] if node and nodes.op(node) == "Where" else [value]
    arrays = [facts.unexpanded(choice, _MAX_MASK) for choice in choices]
    least = 0.0
    for array in arrays if term.fill is None else [np.array(term.fill)]:
        if array is None:
            return -math.inf
        scaled = array.astype(np.float64) * term.scale
        least = scaled.min(initial=least, where=np.isfinite(scaled) if of_finite else True)
    return float(least)


def may_be_infinite(bias: ir.Value, facts: Facts) -> bool:
    """Of one that has been written, and may be squeezed."""
    maker = nodes.origin(bias, _MOVES).producer()
    floor = facts.scalar(maker.inputs[-1]) if maker and nodes.op(maker) == "Max" else None
    return math.isinf(_least(Term(bias, ()), facts) if floor is None else floor)


def _own_layout(term: Term, found: Attention) -> Layout:
    shape = found.sizes.shape(term.value)
    axes = layouts.resolved(term.layout)[len(term.layout) - len(shape) :]
    return tuple(() if dim == 1 else axis for axis, dim in zip(axes, shape))


def _proved(term: Term, own: Layout, found: Attention) -> Layout:
    """The axes that are known to have their full size. Any other may be 1, and broadcast."""
    pairs = zip(own, found.sizes.shape(term.value))
    return tuple(axis for axis, dim in pairs if layouts.size(axis) == dim)


def pieces(group: layouts.Axis, owned: list[Layout]) -> Layout:
    """One axis, unless a term has only some of its factors."""
    is_whole = all(group in own or set(group).isdisjoint(layouts.flat(own)) for own in owned)
    return (group,) if is_whole else tuple((factor,) for factor in group)


def _placed(x: Operand, own: Layout, proved: Layout, split: Layout, arranger: Arranger) -> Operand:
    target = held(split, [own])
    if own == target:
        return x
    # A Reshape can copy a size that may be 1, but can neither split it nor name it as a number.
    doubtful = tuple(
        axis if axis not in proved and (axis not in split or _is_fixed(axis)) else ()
        for axis in own
    )
    if any(doubtful):
        x = make("Expand", x, arranger.shape(doubtful))
    return relayout(x, own, target, ())


def _is_fixed(axis: layouts.Axis) -> bool:
    return isinstance(layouts.size(axis), int)


def _sum(terms: list[Term], placed: list[Operand], dtype: ir.DataType, facts: Facts) -> Operand:
    """What the terms make of scores that are all 0."""
    total: Operand | None = None
    for term, x in zip(terms, placed):
        if term.fill is not None:
            fill = term.fill * term.scale
            fill = fill if math.isinf(fill) else max(fill, float(np.finfo(dtype.numpy()).min))
            choices = total or constant(0, dtype), constant(fill, dtype)
            total = make("Where", x, *(choices if term.keeps else choices[::-1]))
            continue
        if facts.dtype(term.value) != dtype:
            if not _is_widened(term.value, dtype, facts):
                because = f"its bias, '{term.value.name}', has another type than its queries"
                raise Refusal(Reason.TARGET_LACKS_OP, because)
            x = make("Cast", x, to=dtype)
        x = x if term.scale == 1 else make("Mul", x, constant(term.scale, dtype))
        total = x if total is None else make("Add", total, x)
    assert total is not None
    return total


def _is_widened(value: ir.Value, dtype: ir.DataType, facts: Facts) -> bool:
    return facts.dtype(nodes.origin(value, nodes.CASTS | nodes.LAYOUT_OPS)) == dtype


def _kept(terms: list[Term], placed: list[Operand], dtype: ir.DataType) -> Operand:
    """1 where no Where replaces the score."""
    kept: Operand = constant(1, dtype)
    for term, x in zip(terms, placed):
        if term.fill is not None:
            choices = kept, constant(0, dtype)
            kept = make("Where", x, *(choices if term.keeps else choices[::-1]))
    return kept


def _most(x: Operand, axes: range, facts: Facts) -> Operand:
    if facts.opset < 18:
        return make("ReduceMax", x, axes=list(axes), keepdims=0)
    return make("ReduceMax", x, ints(axes), keepdims=0)


def _squeezed(bias: Operand, dtype: ir.DataType) -> Operand:
    """Bring the deepest fills, and −∞, within half of the type's range, in the same order.

    The fused kernels multiply by log₂e, and go through the keys in blocks. A block that is all −∞
    can give NaN there, and a row whose fills overflow, or are the lowest number, gives zeros.
    """
    flatter = make("Mul", bias, constant(1 / 4, dtype))
    deep = make("Add", flatter, constant(_DEEP[dtype] * 3 / 4, dtype))
    return make("Max", make("Max", bias, deep), constant(np.finfo(dtype.numpy()).min / 2, dtype))
