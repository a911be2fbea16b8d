"""The pass that spreads an InstanceNorm of few large sets over the whole GPU.

Its own kernel gives one block of threads to a set. GroupNorm gives a set many, so each set is
laid out as a sample with one group.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.patch import Patch, constant, ints, make, make_own
from normfold.passes.fuse import offsets
from normfold.passes.jobs import Context, Job, Proposal
from normfold.passes.lower import sums
from normfold.passes.lower.pricing import Pricing

_WIDTHS = range(256, 62, -2)  # Channels, of which a block of that kernel takes two to a thread.


def spread_large_sets(context: Context) -> Iterator[Job]:
    if "GroupNorm" not in context.target.own_ops:
        return
    norms = [n for n in context.nodes() if nodes.op(n) == "InstanceNormalization"]
    norms = [norm for norm in norms if _spread(norm, context)]
    are_safe = offsets.suit_float32_sums(list(map(offsets.of_instances, norms)), context)
    for norm, is_safe in zip(norms, are_safe):
        if is_safe and (patch := _spread(norm, context)):
            yield Job(partial(Proposal, [patch]))


def _spread(norm: ir.Node, context: Context) -> Patch | None:
    facts, pricing, x = context.facts, context.shared(Pricing), nodes.operand(norm)
    sizes, (gain, shift) = (
        dims.static((facts.shape(x) or ())[1:]),
        map(facts.small, norm.inputs[1:]),
    )
    if not sizes or gain is None or shift is None:
        return None
    length = math.prod(sizes[1:])
    if (width := next((width for width in _WIDTHS if length % width == 0), None)) is None:
        return None
    batch, channels, side = pricing.image(x)
    own = pricing.time("group norm", "GroupNorm, bare", x, batch, channels, side)
    before = pricing.time("instance norm", "InstanceNormalization", x, batch, channels, side)
    if own + 2 * pricing.one_pass(x) >= before:
        return None
    sets = make("Reshape", x, ints([-1, length // width, 1, width]))
    neutral = (constant(np.full(width, number), ir.DataType.FLOAT) for number in (1, 0))
    y = make_own("GroupNorm", sets, *neutral, activation=0, epsilon=nodes.epsilon(norm), groups=1)
    y = make("Mul", make("Reshape", y, ints([-1, *sizes])), sums.per_channel(gain, x, facts))
    return Patch({norm.outputs[0]: make("Add", y, sums.per_channel(shift, x, facts))})
