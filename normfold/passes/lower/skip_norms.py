"""The pass that has each norm do the Adds before it: the residual's, and the bias's."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.patch import Made, Operand, Patch, constant, ints, make, make_own
from normfold.ops import table
from normfold.passes.fuse import offsets
from normfold.passes.jobs import Context, Job, alone
from normfold.passes.lower import row_norms, sums
from normfold.passes.lower.pricing import Pricing


def write_skip_norms(context: Context) -> Iterator[Job]:
    if not (own_ops := context.target.own_ops):
        return
    present = context.nodes() if "SkipLayerNormalization" in own_ops else []
    centred = [node for node in present if nodes.op(node) == "LayerNormalization"]
    safe = offsets.suit_float32_sums(list(map(offsets.of_rows, centred)), context)
    unsafe = {node for node, is_safe in zip(centred, safe) if not is_safe}
    for node in context.walk("Lowering", lambda node: bool(table.of(node).norm)):
        if nodes.op(node) in row_norms.SKIP_FORMS and node not in unsafe:
            yield Job(partial(alone, _of_rows(node, context)))
        elif node.op_type == "GroupNorm":
            yield Job(partial(alone, _of_groups(node, context)))


def _of_rows(norm: ir.Node, context: Context) -> Patch | None:
    facts, kind = context.facts, row_norms.SKIP_FORMS[norm.op_type]
    x, gain, y = nodes.operand(norm), nodes.operand(norm, 1), norm.outputs[0]
    if not row_norms.is_of_rows(norm, facts):
        return None
    before = row_norms.time_alone(norm.op_type, x, context)
    if row_norms.time_as_a_skip_norm(norm.op_type, x, context) >= before:
        return None
    found, gives_sum = row_norms.skipped(x, facts), row_norms.is_read_again(x, facts)
    dtype, width = facts.dtype(x) or ir.DataType.FLOAT, facts.array(gain).size
    bias = None if found.bias is None else constant(found.bias, dtype)
    # It takes up to three axes. With one row to each, a bias can stand for a missing skip.
    is_flattened = (facts.rank(x) or 0) > 3 or found.other is None

    def flat(value: ir.Value) -> Operand:
        return make("Reshape", value, ints([-1, 1, width])) if is_flattened else value

    skip: Operand
    if found.other is None:
        numbers = np.zeros(width) if found.bias is None else found.bias
        skip, bias = constant(numbers.reshape(1, 1, width), dtype), None
    else:
        skip = flat(found.other)
    shift = [] if kind != "SkipLayerNormalization" else [nodes.optional_operand(norm, 2)]
    inputs = [flat(found.x), skip, gain, *shift, bias]
    while inputs[-1] is None:
        inputs.pop()
    step = make_own(kind, *inputs, outputs=4 if gives_sum else 1, epsilon=nodes.epsilon(norm)).step
    step.absent = (1, 2)
    results: dict[ir.Value, Operand] = {x: Made(step, 3)} if gives_sum else {}
    results[y] = Made(step)
    if is_flattened:
        results = dict(zip(results, row_norms.shaped_like(results.values(), found.x, facts)))
    return Patch(results)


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
    before = price("GroupNorm", x, *image) + row_norms.adds(found, x, pricing)
    if price(form, x, *image) >= before:
        return None
    bias = [] if found.bias is None else [constant(found.bias, facts.dtype(x) or ir.DataType.FLOAT)]
    gives_sum = nodes.sole_reader(x) is not norm
    inputs = found.x, *norm.inputs[1:3], found.other, *bias
    step = make_own("SkipGroupNorm", *inputs, outputs=2 if gives_sum else 1, **attributes).step
    results: dict[ir.Value, Operand] = {x: Made(step, 1)} if gives_sum else {}
    return Patch(results | {norm.outputs[0]: Made(step)})
