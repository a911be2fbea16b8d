"""The pass that has a Gelu, or the Add of a residual, add the bias before it too."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Operand, Patch, constant, make_own
from normfold.ops import onnxruntime
from normfold.passes.jobs import Context, Job, alone
from normfold.passes.lower import sums
from normfold.passes.lower.pricing import Pricing


def fuse_biases(context: Context) -> Iterator[Job]:
    if not context.target.own_ops:
        return
    rules = {
        ("", "Mul"): _gated,
        ("", "Add"): _residual,
        (onnxruntime.DOMAIN, "Gelu"): _activated,
        (onnxruntime.DOMAIN, "FastGelu"): _activated,
    }
    found = [node for node in context.nodes() if (node.domain, node.op_type) in rules]
    # Backwards, so that each takes in as much as it can.
    for node in (node for node in reversed(found) if node.graph is not None):
        yield Job(partial(alone, rules[node.domain, node.op_type](node, context)))


def _with_bias(
    value: ir.Value, readers: set[ir.Node], facts: Facts
) -> tuple[ir.Value, Operand] | None:
    """The bias is zero if there is none that only these nodes read."""
    width, dtype = (facts.shape(value) or (None,))[-1], facts.dtype(value)
    if not isinstance(width, int) or dtype is None:
        return None
    is_own = readers.issuperset(nodes.readers(value)) and not value.is_graph_output()
    x, bias = (is_own and sums.biased(value, -1, facts)) or (value, np.zeros(width))
    return x, constant(bias, dtype)


def _activated(gelu: ir.Node, context: Context) -> Patch | None:
    """Even with a bias of zeros, BiasGelu can be faster than Gelu."""
    pricing, given = context.shared(Pricing), nodes.operand(gelu)
    kind, form = ("BiasGelu",) * 2 if gelu.op_type == "Gelu" else ("FastGelu", "FastGelu with bias")
    found = None if gelu.inputs[1:] else _with_bias(given, {gelu}, context.facts)
    if found is None or not pricing.allows(kind, given):
        return None
    price, rows = partial(pricing.time, "activation"), pricing.rows(given)
    before = price(gelu.op_type, given, *rows) + (
        0 if found[0] is given else pricing.one_pass(given)
    )
    return (
        Patch({gelu.outputs[0]: make_own(kind, *found)})
        if price(form, given, *rows) < before
        else None
    )


def _gated(product: ir.Node, context: Context) -> Patch | None:
    """One half of the last axis, times the Gelu of the other."""
    facts = context.facts
    for value, gate in (nodes.operands(product), nodes.operands(product)[::-1]):
        gelu = gate.producer()
        if (
            gelu is None
            or gelu.op_type != "Gelu"
            or not gelu.domain
            or nodes.sole_reader(gate) is None
        ):
            continue
        halves = value, nodes.operand(gelu)
        whole = _halved(*halves, facts) if all(map(nodes.sole_reader, halves)) else None
        if whole is not None and context.shared(Pricing).allows("BiasSplitGelu", whole):
            found = _with_bias(whole, set(filter(None, (v.producer() for v in halves))), facts)
            return found and Patch({product.outputs[0]: make_own("BiasSplitGelu", *found)})
    return None


def _halved(first: ir.Value, second: ir.Value, facts: Facts) -> ir.Value | None:
    """The tensor of three axes whose last one they are the halves of, in this order."""
    cuts = [value.producer() for value in (first, second)]
    if cuts[0] is None or cuts[1] is None or {*map(nodes.op, cuts)} not in ({"Split"}, {"Slice"}):
        return None
    whole, shape = nodes.operand(cuts[0]), facts.shape(first)
    if shape is None or len(shape) != 3 or not isinstance(shape[-1], int):
        return None
    if facts.shape(second) != shape or facts.shape(whole) != (*shape[:2], 2 * shape[-1]):
        return None
    if cuts[0].op_type == "Split":
        return whole if tuple(cuts[0].outputs) == (first, second) else None
    starts = [
        (facts.ints(cut, "starts", 1), facts.ints(cut, "steps", 4) or [1]) for cut in cuts if cut
    ]
    is_halved = [(list(start or ()), list(step)) for start, step in starts] == [
        ([0], [1]),
        ([shape[-1]], [1]),
    ]
    return whole if is_halved and cuts[1].inputs[0] is whole else None


def _residual(add: ir.Node, context: Context) -> Patch | None:
    """Without its training mode, BiasDropout is x + bias + skip in one pass."""
    facts, pricing, y = context.facts, context.shared(Pricing), add.outputs[0]
    x, skip, bias = sums.parts(y, -1, facts)
    if skip is None or bias is None or not facts.have_one_shape(skip, y):
        return None
    if not pricing.allows("BiasDropout", y):
        return None
    return Patch(
        {y: make_own("BiasDropout", x, constant(bias, facts.dtype(y) or ir.DataType.FLOAT), skip)}
    )
