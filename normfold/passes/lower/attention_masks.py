"""Turn all that an attention does to its scores into one bias, as MultiHeadAttention takes it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from normfold.analysis import layout as layouts
from normfold.analysis.attention.find import Attention, Term
from normfold.analysis.layout import Layout
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Operand, constant, ints, make
from normfold.io import tensors
from normfold.passes.fuse.relayout import relayout
from normfold.passes.lower.arranging import Arranger
from normfold.remarks import Reason, Refusal

_MAX_MASK = 1 << 24  # Elements of a stored mask that are looked at.
# Below these a bias is squeezed. Any score is lost in the rounding of the second.
_DEEP = {ir.DataType.FLOAT16: -(2.0**14), ir.DataType.FLOAT: -(2.0**100)}


class Flags(NamedTuple):
    """0 or 1 for each row of scores."""

    values: Operand
    layout: Layout


@dataclass
class Mask:
    """What stands for the terms of an attention. The flags make up for what a bias cannot do."""

    bias: Operand | None = None
    is_causal: bool = False
    reads_scores: Flags | None = None  # 0 where a Where has replaced them all by its fill.
    has_weights: Flags | None = None  # 0 where a guard has made zeros of them all.


def of(found: Attention, target: Layout, dtype: ir.DataType, arranger: Arranger) -> Mask:
    """`target` has the batch, the heads, the queries and the keys."""
    facts = found.sizes.facts
    terms = [term for term in found.terms if not _does_nothing(term, facts)]
    if not terms:
        return Mask()
    if len(terms) == 1 and _is_causal(terms[0], target, facts):
        return Mask(is_causal=True)
    owned = [_own_layout(term, found) for term in terms]
    groups = [pieces(group, owned) for group in target]
    split = tuple(axis for group in groups for axis in group)
    joint = _held(split, owned)
    placed = [_placed(term, own, split, found, arranger) for term, own in zip(terms, owned)]
    bias = _sum(terms, placed, dtype, facts)

    mask, keys = Mask(), range(-len(groups[-1]), 0)
    least = sum(_least(term, facts) for term in terms)
    if found.is_guarded and least < np.finfo(dtype.numpy()).min:
        # Compared first: a ReduceMax need not give −∞, if it starts from the lowest finite number.
        is_finite = make("Cast", make("Greater", bias, constant(-np.inf, dtype)), to=dtype)
        mask.has_weights = Flags(_most(is_finite, keys, facts), joint[: keys.start])
    if any(_may_fill_a_row(term, found) for term in terms):
        filled = _held(split, [own for term, own in zip(terms, owned) if term.fill is not None])
        kept = _most(_kept(terms, placed, dtype), keys, facts)
        mask.reads_scores = Flags(kept, filled[: keys.start])
    if least < _DEEP[dtype]:
        bias = _squeezed(bias, dtype)

    # The kernel broadcasts the whole batch and all the heads, and nothing else.
    full = (*_held(target[:2], owned), *target[2:])
    wide = _held(split, [full])
    lone = [axis for axis in target[:2] if axis in joint]
    proved = [axis for term, own in zip(terms, owned) for axis in _proved(term, own, found)]
    wanted = tuple(() if axis in lone or axis in proved else axis for axis in wide)
    if any(wanted):
        bias = make("Expand", bias, arranger.shape(wanted))
    mask.bias = relayout(bias, wide, full, ())
    return mask


def has_terms(found: Attention) -> bool:
    return not all(_does_nothing(term, found.sizes.facts) for term in found.terms)


def _held(layout: Layout, holders: list[Layout]) -> Layout:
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


def _least(term: Term, facts: Facts) -> float:
    if term.fill is not None:
        return term.fill * term.scale
    value = nodes.origin(term.value, nodes.LAYOUT_OPS | {"Expand", "Slice"})
    node = value.producer()
    choices = nodes.operands(node)[1:] if node and nodes.op(node) == "Where" else [value]
    arrays = [facts.unexpanded(choice, _MAX_MASK) for choice in choices]
    return min(
        -math.inf
        if array is None
        else float((array.astype(np.float64) * term.scale).min(initial=0))
        for array in arrays
    )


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


def _placed(
    term: Term, own: Layout, split: Layout, found: Attention, arranger: Arranger
) -> Operand:
    x: Operand = term.value
    target = _held(split, [own])
    if own == target:
        return x
    # A Reshape can copy a size that may be 1, but can neither split it nor name it as a number.
    proved = _proved(term, own, found)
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
    can give NaN there, and a row whose fills overflow gives zeros.
    """
    flatter = make("Mul", bias, constant(1 / 4, dtype))
    deep = make("Add", flatter, constant(_DEEP[dtype] * 3 / 4, dtype))
    return make("Max", make("Max", bias, deep), constant(np.finfo(dtype.numpy()).min / 2, dtype))
