"""The pass that keeps the channels last through a pool or a Pad, where that is faster."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import shapes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Made, Operand, Patch, Step, make
from normfold.ops.expansions import TO_FIRST, TO_LAST
from normfold.ops.record import CHANNELS_LAST_DOMAIN
from normfold.passes.jobs import Context, Job, alone
from normfold.passes.lower import pads
from normfold.passes.lower.pads import Priced
from normfold.passes.lower.pricing import TRANSPOSE, Pricing
from normfold.targets.device import name_of

POOL_FORMS = {
    "MaxPool": "MaxPool of 3",
    "AveragePool": "AveragePool of 2",
    "GlobalAveragePool": "GlobalAveragePool",
    "ReduceMean": "ReduceMean of the pixels",
}


def close_gaps(context: Context) -> Iterator[Job]:
    if "NhwcConv" not in context.target.own_ops:
        return
    for node in context.walk("Lowering", lambda node: nodes.op(node) in (*POOL_FORMS, "Pad")):
        yield Job(partial(alone, _across(node, context) or _already_last(node, context)))


def has_plain_windows(pool: ir.Node) -> bool:
    """Whether it gives no indices, and each of its windows is dense and centred on the image."""
    amounts = list(nodes.attribute(pool, "pads", ()))
    return (
        amounts[: len(amounts) // 2] == amounts[len(amounts) // 2 :]
        and nodes.attribute(pool, "auto_pad", "NOTSET") in ("NOTSET", "VALID")
        and set(nodes.attribute(pool, "dilations", ())) <= {1}
        and not nodes.attribute(pool, "ceil_mode")
        and not any(map(nodes.is_used, pool.outputs[1:]))
    )


def _is_transpose(node: ir.Node, order: list[int]) -> bool:
    return nodes.op(node) == "Transpose" and nodes.permutation(node, 0) == order


def _across(node: ir.Node, context: Context) -> Patch | None:
    """For one behind a Transpose from the channels last. That and the one back may then go."""
    pricing, x, y = context.shared(Pricing), nodes.operand(node), node.outputs[0]
    if (before := x.producer()) is None or not _is_transpose(before, TO_FIRST):
        return None
    if node.op_type == "Pad":
        new = pads.with_channels_last(node, nodes.operand(before), (2, 3), context)
        time = pricing.kernel(y, "Pad by 1")
    else:
        new = _pool(node, nodes.operand(before), context)
        time = pricing.time("pool", POOL_FORMS[node.op_type], x, *pricing.image(x))
    if new is None:
        return None
    if nodes.sole_reader(x) is node:
        time += pricing.kernel(x, TRANSPOSE)
    backs = (n for n in nodes.readers(y) if n.graph is node.graph and _is_transpose(n, TO_LAST))
    results: dict[ir.Value, Operand] = {}
    if (back := next(backs, None)) is None or len(y.uses()) > 1 or y.is_graph_output():
        results[y] = make("Transpose", new.result, perm=TO_FIRST)
        time -= pricing.kernel(y, TRANSPOSE)
    if back is not None:
        results[back.outputs[0]] = new.result
        time += pricing.kernel(y, TRANSPOSE)
    return Patch(results) if new.time < time else None


def _pool(pool: ir.Node, last: ir.Value, context: Context) -> Priced | None:
    op_type, attributes = pool.op_type, dict(pool.attributes)
    if op_type == "ReduceMean":
        if not _is_global_pool(pool, context.facts):
            return None
        op_type, attributes = "GlobalAveragePool", {}
    if name_of(CHANNELS_LAST_DOMAIN, op_type) not in context.target.own_ops:
        return None
    pricing, form = context.shared(Pricing), f"{POOL_FORMS[op_type]}, channels last"
    step = Step(op_type, [last], attributes, domain=CHANNELS_LAST_DOMAIN)
    time = pricing.time("pool", form, last, *pricing.image(last, is_last=True))
    return Priced(Made(step), time) if has_plain_windows(pool) else None


def _is_global_pool(mean: ir.Node, facts: Facts) -> bool:
    """A pool refuses an image without pixels."""
    has_pixels = not any(map(facts.may_be_zero, (facts.shape(nodes.operand(mean)) or (0,))[-2:]))
    return has_pixels and nodes.keeps_dims(mean) and shapes.reduced_axes(mean, 4, facts) == [2, 3]


def _already_last(node: ir.Node, context: Context) -> Patch | None:
    """A Pad of the second axis, as models from TensorFlow have it."""
    amounts, y = context.facts.ints(node, "pads", 1) or (), node.outputs[0]
    if node.op_type != "Pad" or not any(amounts[1::4]) or not context.facts.is_activation(y):
        return None
    new = pads.with_channels_last(node, nodes.operand(node), (1, 2), context)
    time = context.shared(Pricing).kernel(y, "Pad by 1, channels last")
    return Patch({y: new.result}) if new is not None and new.time < time else None
