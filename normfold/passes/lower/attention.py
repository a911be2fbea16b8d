"""The pass that writes each attention as one MultiHeadAttention, where that is faster."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from normfold.analysis import layout as layouts
from normfold.analysis.attention import find, path
from normfold.analysis.attention.find import Attention
from normfold.analysis.layout import Axis, Layout
from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.patch import Operand, Patch, make, make_own
from normfold.passes.fuse.relayout import Inexpressible, relayout
from normfold.passes.jobs import Context, Job, Proposal
from normfold.passes.lower import arranging, attention_masks
from normfold.passes.lower.arranging import Arranger
from normfold.passes.lower.attention_masks import Flags, Mask
from normfold.passes.lower.pricing import Pricing
from normfold.passes.lower.sharing import Shared
from normfold.remarks import Reason, Refusal

_OP = "MultiHeadAttention"
# With any other size of a head it runs the same kernels as the primitives.
_HEAD_STEP, _LARGEST_HEAD = 8, 256
_RUN = 8  # Keys whose bias a kernel reads at once.


class _Roles(NamedTuple):
    """How the factors of an attention's rows are shared out among the op's axes."""

    batch: Axis
    heads: Axis
    length: Axis


def write_attention(context: Context) -> Iterator[Job]:
    if not context.target.own_ops:
        return
    shared = Shared()
    for softmax in context.walk("Lowering", lambda node: nodes.op(node) == "Softmax"):
        if (around := path.through(softmax, context.facts)) is None:
            continue
        site = context.findings.site("Attention", softmax.outputs[0])
        yield (job := Job(partial(_propose, around, shared, context), [site]))
        shared.note(job)
    yield from shared.merges(context)


def _propose(around: path.Path, shared: Shared, context: Context) -> Proposal:
    found = find.attention(around, context.facts)
    try:
        patch = _patch(found, shared, context)
    except Inexpressible:
        raise Refusal(Reason.SHAPE_UNKNOWN, "too many of its sizes are open") from None
    return Proposal([patch], "fused", _OP)


def _patch(found: Attention, shared: Shared, context: Context) -> Patch:
    dtype, pricing = _require_kernel(found, context), context.shared(Pricing)
    batch, heads, length = roles = _fitting(_roles(found), found, pricing)
    q_layout, out_layout = ((batch, length, heads + last) for last in (found.depth, found.width))
    k_layout, v_layout = _key_layouts(found, roles)
    q = arranging.nearest(found.queries, q_layout)
    k, v = arranging.nearest(found.keys, k_layout), arranging.nearest(found.values, v_layout)
    arranger = Arranger([q, k], shared.lengths, context.facts)
    mask = attention_masks.of(found, (*roles, found.positions), dtype, arranger)
    _require_gain(found, roles, mask, pricing)

    queries, common = arranger.arranged(q, q_layout), [mask.bias]
    if mask.reads_scores is not None:
        queries = _flagged(queries, found.depth, mask.reads_scores, roles, arranger)
        common.append(mask.reads_scores.values)
    inputs = [queries, arranger.arranged(k, k_layout), arranger.arranged(v, v_layout)]
    result: Operand = make_own(
        _OP,
        *inputs,
        *([] if mask.bias is None else [None, None, mask.bias]),
        num_heads=layouts.size(heads),
        scale=found.scale * q.scale * k.scale,
        **({"unidirectional": 1} if mask.is_causal else {}),
    )
    if mask.has_weights is not None:
        result = _flagged(result, found.width, mask.has_weights, roles, arranger)
        common.append(mask.has_weights.values)
    result = arranger.moved(result, out_layout, found.result.layout)
    return shared.offer(Patch({found.result.value: result}), common)


def _roles(found: Attention) -> list[_Roles]:
    """The best first. The queries and the result are to lie in memory as the op wants them."""
    rows = tuple(factor for factor in found.result.order if factor in found.rows)
    with_keys = {*found.keys[0].order, *found.values[0].order}
    own = [factor for factor in rows if factor not in with_keys]
    fixed = [f for f in rows if f in with_keys and isinstance(f.size, int)]
    for order in (rows, found.queries[-1].order):
        start = min((order.index(factor) for factor in own if factor in order), default=len(order))
        if heads := tuple(factor for factor in order[start:] if factor in fixed):
            break
    else:
        heads = tuple(fixed)
    batch = tuple(factor for factor in rows if factor in with_keys and factor not in heads)
    # Heads that share their keys are only more queries, and then no key need be repeated. That
    # takes Transposes of the queries and the result, unless all heads share them.
    stored = {
        f for trail in (found.keys, found.values) for f in arranging.earliest(trail)[-1].order
    }
    distinct = tuple(factor for factor in heads if factor in stored)
    folded = _Roles(batch, distinct, tuple(f for f in rows if f not in batch + distinct))
    repeated = _Roles(batch, heads, tuple(own))
    is_worth_it = not distinct or len(_key_layouts(found, folded)[0]) == 4
    return [folded, repeated] if is_worth_it else [repeated]


def _fitting(choices: list[_Roles], found: Attention, pricing: Pricing) -> _Roles:
    """The first with which the target can read the bias, whatever the open sizes are."""
    keys = layouts.size(found.positions)
    for roles in choices:
        queries = layouts.size(roles.length)
        is_odd = isinstance(queries, int) and queries % _RUN
        is_even = dims.exact_quotient(keys, _RUN) or dims.exact_quotient(keys, queries)
        is_ragged = attention_masks.has_terms(found) and not (is_odd or is_even)
        if pricing.allows(_OP, found.result.value, has_ragged_bias=is_ragged):
            return roles
    because = f"{_OP} can crash on a mask if the queries are a multiple of {_RUN} and the keys not"
    raise Refusal(Reason.TARGET_LACKS_OP, because)


def _key_layouts(found: Attention, roles: _Roles) -> list[Layout]:
    """Of the keys and the values. The op also takes both with the heads first, like a cache."""
    pairs = (found.keys, found.depth), (found.values, found.width)
    last: list[Layout] = [(roles.batch, found.positions, roles.heads + size) for _, size in pairs]
    first: list[Layout] = [(roles.batch, roles.heads, found.positions, size) for _, size in pairs]

    def transposes(targets: list[Layout]) -> int:
        chosen = ((arranging.nearest(trail, to), to) for (trail, _), to in zip(pairs, targets))
        return sum(1 for view, to in chosen if not arranging.is_in_order(view, to))

    return min(last, first, key=transposes)


def _flagged(x: Operand, size: Axis, flags: Flags, roles: _Roles, arranger: Arranger) -> Operand:
    """Queries or results, times the flag of their row."""
    batch, heads, length = roles
    pieces = attention_masks.pieces
    split = tuple(
        axis for group in (batch, length, heads) for axis in pieces(group, [flags.layout])
    )
    had = tuple(axis if axis in flags.layout else () for axis in split)
    layout = (batch, length, heads + size)
    spread = relayout(flags.values, flags.layout, (*had, ()), ())
    product = make("Mul", arranger.moved(x, layout, (*split, size)), spread)
    return arranger.moved(product, (*split, size), layout)


def _require_kernel(found: Attention, context: Context) -> ir.DataType:
    """Returns the type that it runs in."""
    operands = found.queries[0], found.keys[0], found.values[0], found.result
    dtype, *others = (context.facts.dtype(view.value) for view in operands)
    if dtype is None or any(other != dtype for other in others):
        raise Refusal(Reason.TARGET_LACKS_OP, "its queries and its values differ in type")
    if not context.shared(Pricing).allows(_OP, found.queries[0].value):
        raise Refusal(Reason.TARGET_LACKS_OP, f"the target has no such {_OP} in {dtype.numpy()}")
    for size in map(layouts.size, (found.depth, found.width)):
        if not isinstance(size, int):
            raise Refusal(Reason.SHAPE_UNKNOWN, "the size of its heads is not known")
        if size % _HEAD_STEP or size > _LARGEST_HEAD:
            raise Refusal(Reason.NO_FASTER_FORM, f"no faster kernel takes heads of size {size}")
    return dtype


def _require_gain(found: Attention, roles: _Roles, mask: Mask, pricing: Pricing) -> None:
    like = found.result.value
    batch, heads, length, keys, size = (
        pricing.size(layouts.size(axis)) for axis in (*roles, found.positions, found.depth)
    )
    price = partial(pricing.time, "attention")
    axes = batch, round(math.sqrt(length * keys)), heads, size
    before = price("primitives, added mask" if found.terms else "primitives", like, *axes)
    kind = ", causal" if mask.is_causal else "" if mask.bias is None else ", added mask"
    flags = [flag for flag in (mask.reads_scores, mask.has_weights) if flag is not None]
    if price(_OP + kind, like, *axes) + len(flags) * pricing.one_pass(like) >= before:
        is_half = found.sizes.facts.dtype(like) == ir.DataType.FLOAT16
        remedy = "" if is_half else "--precision float16 may change that"
        raise Refusal(Reason.NO_FASTER_FORM, f"{_OP} is no faster at its sizes", remedy)
