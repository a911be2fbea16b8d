"""The passes that write each attention as the fastest op that the target has for it."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import onnx_ir as ir

from normfold.analysis import layout as layouts
from normfold.analysis.attention import find, path
from normfold.analysis.attention.cache import Cache
from normfold.analysis.attention.find import Attention
from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.patch import Patch
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.passes.findings import settle
from normfold.passes.fuse import choose_opset
from normfold.passes.fuse.relayout import Inexpressible
from normfold.passes.jobs import Context, Job, Proposal, alone
from normfold.passes.lower import attention_masks, attention_ops, attention_roles
from normfold.passes.lower.attention_masks import Mask
from normfold.passes.lower.attention_ops import MULTI_HEAD, STANDARD, STANDARD_OPSET, Form
from normfold.passes.lower.attention_roles import Roles
from normfold.passes.lower.pricing import Pricing
from normfold.passes.lower.sharing import Shared
from normfold.remarks import Reason, Refusal

_RUN = 8  # Keys whose bias a kernel reads at once.


class _Obstacle:
    """Why the model cannot have the opset of the standard op."""

    def __init__(self, context: Context) -> None:
        self.refusal = Refusal(Reason.OPSET_TOO_LOW, "--opset names a lower one")


def raise_opset(context: Context) -> Iterator[Job]:
    """Only if the standard op is the fastest for some site."""
    recipe = context.recipe
    is_free = not isinstance(recipe.opset, int) and "attention" not in recipe.skip
    if not context.target.own_ops or context.facts.opset >= STANDARD_OPSET or not is_free:
        return
    if any(_wants_the_standard_op(around, context) for _, around in _paths(context)):
        yield (job := Job(partial(choose_opset.move_if_safe, context, STANDARD_OPSET)))
        obstacle = context.shared(_Obstacle)
        obstacle.refusal = job.refusal or obstacle.refusal


def write_attention(context: Context) -> Iterator[Job]:
    for node in context.nodes():
        if Trait.ATTENTION in table.of(node):
            settle(context.findings.site("Attention", node.outputs[0]), "native", node.op_type)
    shared = Shared()
    for softmax, around in _paths(context):
        site = context.findings.site("Attention", softmax.outputs[0])
        shapes: dict[ir.Node, Patch] = {}
        yield (job := Job(partial(_propose, around, shared, shapes, context), [site]))
        shared.note(job)
        for node, patch in shapes.items():
            if job.refusal is None and node.graph is not None:  # Most go with the primitives.
                yield Job(partial(alone, patch))
    yield from shared.merges(context)


def _paths(context: Context) -> Iterator[tuple[ir.Node, path.Path]]:
    for softmax in context.walk("Lowering", lambda node: nodes.op(node) == "Softmax"):
        if (around := path.through(softmax, context.facts)) is not None:
            yield softmax, around


def _wants_the_standard_op(around: path.Path, context: Context) -> bool:
    with suppress(Refusal):
        found = find.attention(around, context.facts)
        return _fastest(found, context, STANDARD_OPSET).op_type == STANDARD
    return False


def _propose(
    around: path.Path, shared: Shared, shapes: dict[ir.Node, Patch], context: Context
) -> Proposal:
    found, target = find.attention(around, context.facts), context.target
    if target.takes_onnxruntime_ops and not target.own_ops:
        remedy = "--target onnxruntime-cpu or onnxruntime-cuda fuses it, and is faster"
        raise Refusal(Reason.TARGET_LACKS_OP, "the result is not for one provider alone", remedy)
    if not target.own_ops:
        raise Refusal(Reason.TARGET_LACKS_OP, f"no fused form is written for {target.any_name}")
    form = _fastest(found, context, context.facts.opset)
    patch, mask, read = attention_ops.written(found, form, _type(found), shared.lengths)
    shapes.update(read)
    return Proposal([shared.offer(patch, mask.common())], "fused", form.op_type)


def _fastest(found: Attention, context: Context, opset: int) -> Form:
    """Of each op, the first form that fits is priced."""
    savings: dict[str, tuple[float, Form]] = {}
    refusals: list[Refusal] = []
    for form in _forms(found, context.shared(Pricing)):
        try:
            if form.op_type not in savings:
                savings[form.op_type] = _saving(found, form, context, opset), form
        except Refusal as refusal:
            refusals.append(refusal)
        except Inexpressible:
            refusals.append(Refusal(Reason.SHAPE_UNKNOWN, "too many of its sizes are open"))
    saving, best = max(savings.values(), key=lambda item: item[0], default=(0, None))
    if best is not None and saving > 0:
        return best
    if best is None or any(item.reason is Reason.OPSET_TOO_LOW for item in refusals):
        raise min(refusals, key=lambda item: item.reason is not Reason.OPSET_TOO_LOW)
    may_halve = context.target.device is not None and _type(found) != ir.DataType.FLOAT16
    remedy = "--precision float16 may change that" if may_halve else ""
    raise Refusal(Reason.NO_FASTER_FORM, "no fused op is faster at its sizes", remedy)


def _forms(found: Attention, pricing: Pricing) -> Iterator[Form]:
    if found.cap is None:
        yield from (Form(MULTI_HEAD, roles) for roles in attention_roles.with_own_keys(found))
    roles, cache = attention_roles.with_shared_keys(found), found.cache
    has_guard = pricing.allows(STANDARD, found.result.value, has_empty_rows=True)
    if cache is not None and _always_grows(cache, roles):
        pairs = (cache.keys, found.depth), (cache.values, found.width)
        if all(
            layouts.resolved(grown.whole.layout)
            == roles.heads_first(found.positions, size, of_keys=True)
            for grown, size in pairs
        ):
            yield Form(STANDARD, roles, cache, has_guard)
    yield Form(STANDARD, roles, None, has_guard)


def _always_grows(cache: Cache, roles: Roles) -> bool:
    """The op takes an empty past, but no empty new keys. What the caller feeds is the past."""
    parts = (view for grown in (cache.keys, cache.values) for view in (grown.old, grown.new[0]))
    is_fed = [nodes.origin(view.value, nodes.CASTS).is_graph_input() for view in parts]
    if any(is_fed):
        return all(is_fed[::2])
    return attention_roles.has_keys(layouts.size(cache.added), layouts.size(roles.length))


def _saving(found: Attention, form: Form, context: Context, opset: int) -> float:
    pricing = context.shared(Pricing)
    _require_kernel(found, form, pricing)
    patch, mask, _ = attention_ops.written(found, form, _type(found), {})
    if form.cache is not None and (mask.is_causal or not _can_wait(patch)):
        raise Refusal(Reason.ACTIVATION_SHARED, "its cache is needed before it")
    before, after = _times(found, form, mask, pricing)
    if after < before and form.op_type == STANDARD and opset < STANDARD_OPSET:
        why = context.shared(_Obstacle).refusal
        because = f"its fastest op needs opset {STANDARD_OPSET}, and {why.because}"
        raise Refusal(why.reason, because, why.remedy)
    return before - after if after < before else 0


def _type(found: Attention) -> ir.DataType:
    operands = found.queries[0], found.keys[0], found.values[0], found.result
    dtype, *others = (found.sizes.facts.dtype(view.value) for view in operands)
    if dtype is None or any(other != dtype for other in others):
        raise Refusal(Reason.TARGET_LACKS_OP, "its queries and its values differ in type")
    return dtype


def _require_kernel(found: Attention, form: Form, pricing: Pricing) -> None:
    sizes = dims.static(map(layouts.size, (found.depth, found.width)))
    if sizes is None:
        raise Refusal(Reason.SHAPE_UNKNOWN, "the size of its heads is not known")
    keys, queries = layouts.size(found.positions), layouts.size(form.roles.length)
    is_odd = isinstance(queries, int) and queries % _RUN
    is_even = dims.exact_quotient(keys, _RUN) or dims.exact_quotient(keys, queries)
    is_ragged = attention_masks.has_terms(found) and not (is_odd or is_even)
    cap = {} if found.cap is None else {"softcap": found.cap}
    if why := pricing.objection(
        form.op_type, found.result.value, head_sizes=sizes, has_ragged_bias=is_ragged, **cap
    ):
        raise Refusal(Reason.TARGET_LACKS_OP, f"the target {why}")


def _can_wait(patch: Patch) -> bool:
    """Whether only the replaced nodes need the other results before the first is computed."""
    first, *others = patch.results
    last, read = first.producer(), set(patch.inputs())
    assert last is not None and last.graph is not None
    if any(value.graph is not last.graph for value in others):
        return False
    derived, order = set(others), list(last.graph)
    early = order[: order.index(last) + 1]
    for node in early:
        nested = (inner for body in nodes.bodies(node) for inner in nodes.walk(body))
        if any(not derived.isdisjoint(inner.inputs) for inner in nested):
            return False
        if not derived.isdisjoint(node.inputs):
            derived.update(node.outputs)
    inside = derived - set(patch.results)
    users = {node for value in inside for node, _ in value.uses()}
    is_output = any(value.is_graph_output() for value in inside)
    return derived.isdisjoint(read) and users.issubset(early) and not is_output


def _times(found: Attention, form: Form, mask: Mask, pricing: Pricing) -> tuple[float, float]:
    """Of the primitives, and of the form."""
    like, roles = found.result.value, form.roles
    batch, heads, length, key_heads, keys, size = (
        pricing.size(layouts.size(axis)) for axis in (*roles, found.positions, found.depth)
    )
    flags = sum(flag is not None for flag in (mask.reads_scores, mask.has_weights))
    extra = flags * pricing.one_pass(like)
    if form.cache is not None or key_heads != heads:
        axes = [batch, length, max(keys - length, 0), heads, key_heads, size]
        sites, is_masked = "grouped attention", True  # It was measured only with masks.
    else:
        axes = [batch, round(math.sqrt(length * keys)), heads, size]
        sites, is_masked = "attention", mask.bias is not None
    kind = ", causal" if mask.is_causal else ", added mask" if is_masked else ""
    primitives = "primitives, added mask" if kind else "primitives"
    before, after = (pricing.time(sites, n, like, *axes) for n in (primitives, form.op_type + kind))
    return before, after + extra
