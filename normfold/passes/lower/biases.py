"""The passes that give each Conv's bias its cheapest form.

On CUDA a Conv adds its bias with a slow kernel of its own, which can take longer than the Conv.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Made, Patch, copy_of, make
from normfold.passes.jobs import Context, Job, Proposal, alone
from normfold.passes.lower import floors, layout_gaps, sums
from normfold.passes.lower.pricing import Pricing

CONV_SITES = "conv bias, dense conv, depthwise conv"


def conv_axes(conv: ir.Node, pricing: Pricing) -> tuple[int, ...]:
    """As the table of timings has them."""
    filters, _, *kernel = pricing.shape(nodes.operand(conv, 1))
    stride, groups = nodes.attribute(conv, "strides", [1])[0], nodes.attribute(conv, "group", 1)
    return *pricing.image(nodes.operand(conv)), filters, max(kernel), stride, groups


def move_biases(context: Context) -> Iterator[Job]:
    """In the order of the graph, so that a bias can move on from where it has come to."""
    if "NhwcConv" not in context.target.own_ops:
        return
    facts = context.facts
    for node in context.walk("Lowering", lambda node: facts.is_activation(node.outputs[0])):
        for rule in _RULES.get(nodes.op(node), ()):
            if node.graph is not None:
                yield (job := Job(partial(_planned, rule, node, context)))
                for conv in (new for new in job.added if new.op_type == "Conv" and new.inputs[2:]):
                    yield Job(partial(_planned, _as_an_add, conv, context))


def _planned(
    rule: Callable[[ir.Node, Context], Patch | None], node: ir.Node, context: Context
) -> Proposal | None:
    return alone(rule(node, context))


def _as_an_add(conv: ir.Node, context: Context) -> Patch | None:
    """Conv(x, W, b) == Conv(x, W) + b."""
    facts, pricing, y = context.facts, context.shared(Pricing), conv.outputs[0]
    bias = facts.small(nodes.optional_operand(conv, 2))
    if bias is None or not all(map(facts.shape, (*nodes.operands(conv), y))):
        return None
    whole, bare = (
        pricing.time(CONV_SITES, form, y, *conv_axes(conv, pricing))
        for form in ("Conv with bias", "Conv")
    )
    if not bias.any():
        return Patch({y: Made(copy_of(conv, {2: None}))})
    if bare + pricing.one_pass(y) >= whole and not _has_company(y, facts):
        return None
    return Patch({y: make("Add", Made(copy_of(conv, {2: None})), sums.per_channel(bias, y, facts))})


def _has_company(y: ir.Value, facts: Facts) -> bool:
    """Whether the next op can do the Add, or does not need it."""
    reader = nodes.sole_reader(y)
    return reader is not None and nodes.op(reader) in ("Add", "Relu", "InstanceNormalization")


def _cancelled(norm: ir.Node, context: Context) -> Patch | None:
    """An InstanceNorm does not see a shift of a channel."""
    found = sums.biased(nodes.operand(norm), 1, context.facts)
    return found and Patch({norm.outputs[0]: Made(copy_of(norm, {0: found[0]}))})


def _summed(add: ir.Node, context: Context) -> Patch | None:
    """(x + a) + (y + b) == (x + y) + (a + b), and (x + a) + y == x + (y + a) for a small y."""
    facts, result, terms = context.facts, add.outputs[0], nodes.operands(add)
    if (facts.rank(result) or 0) < 3:
        return None
    found = [sums.biased(v, 1, facts) if nodes.sole_reader(v) is add else None for v in terms]
    if found[0] and found[1] and terms[0] is not terms[1]:
        total = sums.per_channel(np.add(found[0][1], found[1][1], dtype=np.float64), result, facts)
        return Patch({result: make("Add", make("Add", found[0][0], found[1][0]), total)})
    for own, other in zip(found, terms[::-1]):
        shape = facts.shape(other)
        is_flat = shape is not None and len(shape) == facts.rank(result) and set(shape[2:]) == {1}
        if own and is_flat and facts.is_activation(other):
            x, bias = own
            small = make("Add", other, sums.per_channel(bias, result, facts))
            return Patch({result: make("Add", x, small)})
    return None


def _behind_the_pool(pool: ir.Node, context: Context) -> Patch | None:
    """MaxPool(Relu(x + b)) == Relu(MaxPool(x) + b), which has fewer elements to go over."""
    facts, pricing = context.facts, context.shared(Pricing)
    x, y = nodes.operand(pool), pool.outputs[0]
    relu = x.producer()
    if relu is None or nodes.op(relu) != "Relu" or nodes.sole_reader(x) is not pool:
        return None
    if not layout_gaps.has_plain_windows(pool) or pricing.one_pass(y) >= pricing.one_pass(x):
        return None
    source = nodes.operand(relu)
    found = sums.biased(source, 1, facts) if nodes.sole_reader(source) is relu else None
    pooled = Made(copy_of(pool, {0: found[0] if found else source}))
    shifted = make("Add", pooled, sums.per_channel(found[1], y, facts)) if found else pooled
    return Patch({y: make("Relu", shifted)})


_RULES = {
    "Conv": (floors.as_a_max, _as_an_add),
    "Add": (_summed,),
    "InstanceNormalization": (_cancelled,),
    "MaxPool": (_behind_the_pool,),
}


def keep_adds_apart(context: Context) -> Iterator[Job]:
    """onnxruntime folds an Add behind a Conv back into its bias, but not a Sub."""
    if "NhwcConv" in context.target.own_ops:
        for add in context.walk("Lowering", lambda node: nodes.op(node) == "Add"):
            yield Job(partial(alone, _as_a_sub(add, context.facts)))


def _as_a_sub(add: ir.Node, facts: Facts) -> Patch | None:
    y = add.outputs[0]
    found = sums.biased(y, 1, facts) if (facts.rank(y) or 0) > 2 else None
    if found is None or nodes.op(found[0].producer()) != "Conv":
        return None
    return Patch({y: make("Sub", found[0], sums.per_channel(-found[1], y, facts))})
