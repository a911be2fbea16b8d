"""The pass that has each norm do the Adds before it: the residual's, and the bias's."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Made, Operand, Patch, constant, ints, make, make_own
from normfold.ops import table
from normfold.passes.fuse import offsets
from normfold.passes.jobs import Context, Job, alone
from normfold.passes.lower import sums
from normfold.passes.lower.pricing import Pricing
from normfold.passes.lower.sums import Sum

_SKIP_FORMS = {
    "LayerNormalization": "SkipLayerNormalization",
    "RMSNormalization": "SkipSimplifiedLayerNormalization",
    "SimplifiedLayerNormalization": "SkipSimplifiedLayerNormalization",
}
_SITES = "residual norm, narrow norm"


def write_skip_norms(context: Context) -> Iterator[Job]:
    if not (own_ops := context.target.own_ops):
        return
    present = context.nodes() if "SkipLayerNormalization" in own_ops else []
    centred = [node for node in present if nodes.op(node) == "LayerNormalization"]
    safe = offsets.suit_float32_sums(list(map(offsets.of_rows, centred)), context)
    unsafe = {node for node, is_safe in zip(centred, safe) if not is_safe}
    for node in context.walk("Lowering", lambda node: bool(table.of(node).norm)):
        if nodes.op(node) in _SKIP_FORMS and node not in unsafe:
            yield Job(partial(alone, _of_rows(node, context)))
        elif node.op_type == "GroupNorm":
            yield Job(partial(alone, _of_groups(node, context)))


def _of_rows(norm: ir.Node, context: Context) -> Patch | None:
    facts, pricing, kind = context.facts, context.shared(Pricing), _SKIP_FORMS[norm.op_type]
    x, y, shape = nodes.operand(norm), norm.outputs[0], facts.shape(nodes.operand(norm)) or ()
    affine = nodes.operands(norm)[1:]
    is_of_rows = len(shape) > 1 and nodes.attribute(norm, "axis", -1) in (-1, len(shape) - 1)
    is_plain = all(
        facts.shape(v) == shape[-1:] and facts.dtype(v) == facts.dtype(x) for v in affine
    )
    if not (is_of_rows and is_plain and isinstance(shape[-1], int) and pricing.allows(kind, x)):
        return None
    if any(map(nodes.is_used, norm.outputs[1:])) or not all(map(facts.is_constant, affine)):
        return None
    found = sums.parts(x, -1, facts)
    if found.other is not None and not facts.have_one_shape(found.other, x):
        found = Sum(x, None, None)
    gives_sum = found.x is not x and nodes.sole_reader(x) is not norm
    price = partial(pricing.time, _SITES)
    before = price(norm.op_type, x, *pricing.rows(x)) + _adds(found, x, pricing)
    if price(f"{kind} with sum" if gives_sum else kind, x, *pricing.rows(x)) >= before:
        return None
    dtype, width = facts.dtype(x) or ir.DataType.FLOAT, shape[-1]
    bias = None if found.bias is None else constant(found.bias, dtype)
    # It takes up to three axes. With one row to each, a bias can stand for a missing skip.
    is_flattened = len(shape) > 3 or found.other is None

    def flat(value: ir.Value) -> Operand:
        return make("Reshape", value, ints([-1, 1, width])) if is_flattened else value

    skip: Operand
    if found.other is None:
        numbers = np.zeros(width) if found.bias is None else found.bias
        skip, bias = constant(numbers.reshape(1, 1, width), dtype), None
    else:
        skip = flat(found.other)
    shift = [] if kind != "SkipLayerNormalization" else [nodes.optional_operand(norm, 2)]
    inputs = [flat(found.x), skip, affine[0], *shift, bias]
    while inputs[-1] is None:
        inputs.pop()
    step = make_own(kind, *inputs, outputs=4 if gives_sum else 1, epsilon=nodes.epsilon(norm)).step
    step.absent = (1, 2)
    results: dict[ir.Value, Operand] = {x: Made(step, 3)} if gives_sum else {}
    results[y] = Made(step)
    sizes = _sizes_of(found.x, facts)
    return Patch(
        {old: make("Reshape", new, sizes) if is_flattened else new for old, new in results.items()}
    )


def _sizes_of(value: ir.Value, facts: Facts) -> Operand:
    """As a constant, if at most one is open."""
    sizes = [dim if isinstance(dim, int) else -1 for dim in facts.shape(value) or ()]
    return ints(sizes) if sizes.count(-1) < 2 else make("Shape", value)


def _adds(found: Sum, like: ir.Value, pricing: Pricing) -> float:
    """What the Adds of a sum take as nodes of their own."""
    bias = 0 if found.bias is None else pricing.one_pass(like)
    return bias + (0 if found.other is None else pricing.one_pass(like, "Add"))


def _of_groups(norm: ir.Node, context: Context) -> Patch | None:
    facts, pricing, x = context.facts, context.shared(Pricing), nodes.operand(norm)
    found, shape = sums.parts(x, -1, facts), facts.shape(x)
    attributes = dict(norm.attributes)
    is_legal = pricing.allows("SkipGroupNorm", x, groups=nodes.attribute(norm, "groups"))
    if found.other is None or shape is None or not is_legal:
        return None
    if facts.have_one_shape(found.other, x):
        form = "SkipGroupNorm with bias and sum"
    elif facts.shape(found.other) == (shape[0], 1, 1, shape[-1]):
        form = "SkipGroupNorm with a skip per channel"
    else:
        return None
    price, image = partial(pricing.time, "group norm"), pricing.image(x, is_last=True)
    if price(form, x, *image) >= price("GroupNorm", x, *image) + _adds(found, x, pricing):
        return None
    bias = [] if found.bias is None else [constant(found.bias, facts.dtype(x) or ir.DataType.FLOAT)]
    gives_sum = nodes.sole_reader(x) is not norm
    inputs = found.x, *norm.inputs[1:3], found.other, *bias
    step = make_own("SkipGroupNorm", *inputs, outputs=2 if gives_sum else 1, **attributes).step
    results: dict[ir.Value, Operand] = {x: Made(step, 1)} if gives_sum else {}
    return Patch(results | {norm.outputs[0]: Made(step)})
