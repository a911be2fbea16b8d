"""The pass that writes a LayerNorm of short rows as a GroupNorm.

Its own kernel gives a whole block of threads to each row. GroupNorm gives one block many groups,
so a run of rows is laid out as the channels of one pixel.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Patch, constant, ints, make, make_own
from normfold.passes.fuse import offsets
from normfold.passes.jobs import Context, Job, Proposal
from normfold.passes.lower import row_norms, sums
from normfold.passes.lower.pricing import Pricing
from normfold.targets.cuda import MOST_SAMPLES
from normfold.targets.rules import LAYER_NORM, TensorType

_BLOCK = 512  # The channels that fill one.
_MOST_ELEMENTS = 2**31 - 1  # Most of onnxruntime's CUDA kernels count them in 32 bits.
_MORE_LAUNCHES = 2  # It clears its sums, adds them up, and applies them.


def group_narrow_rows(context: Context) -> Iterator[Job]:
    if "GroupNorm" not in context.target.own_ops:
        return
    norms = [node for node in context.nodes() if _is_faster(node, context)]
    are_safe = offsets.suit_float32_sums(list(map(offsets.of_rows, norms)), context)
    for norm, is_safe in zip(norms, are_safe):
        if is_safe:
            yield Job(partial(Proposal, [_grouped(norm, context.facts)]))


def time(x: ir.Value, context: Context) -> float:
    """Of a LayerNorm of x in this form, with the Adds before it. Forever if it cannot have it."""
    facts, pricing = context.facts, context.shared(Pricing)
    if (rows := _rows_to_a_sample(x, facts)) is None:
        return math.inf
    sample = TensorType(pricing.dtype(x), (None, 1, 1, rows * pricing.shape(x)[-1]))
    if not pricing.allows("GroupNorm", sample, groups=rows):
        return math.inf
    own = pricing.time("narrow norm", "LayerNorm as a GroupNorm of rows", x, *pricing.rows(x))
    adds = row_norms.adds(sums.parts(x, -1, facts), x, pricing)
    return own + adds + _MORE_LAUNCHES * pricing.launch(x)


def _is_faster(node: ir.Node, context: Context) -> bool:
    if nodes.op(node) != LAYER_NORM or not row_norms.is_of_rows(node, context.facts):
        return False
    x = nodes.operand(node)
    return time(x, context) < row_norms.least_time(LAYER_NORM, x, context)


def _rows_to_a_sample(x: ir.Value, facts: Facts) -> int | None:
    """A number that divides the rows of any input, and leaves no more samples than it takes."""
    *rows, width = facts.shape(x) or ()
    assert isinstance(width, int)
    fixed = math.prod(size for size in rows if isinstance(size, int))
    elements = _MOST_ELEMENTS if dims.static(rows) is None else fixed * width
    least = math.ceil(max(_BLOCK, elements // (MOST_SAMPLES + 1) + 1) / width)
    return next((count for count in range(least, 2 * least) if fixed % count == 0), None)


def _grouped(norm: ir.Node, facts: Facts) -> Patch:
    x, gain, *shift = nodes.operands(norm)
    rows, gains = _rows_to_a_sample(x, facts), facts.array(gain)
    assert rows is not None
    vectors = gains, facts.array(shift[0]) if shift else np.zeros_like(gains)
    y = make_own(
        "GroupNorm",
        make("Reshape", x, ints([-1, 1, 1, rows * gains.size])),
        *(constant(np.tile(vector, rows), ir.DataType.FLOAT) for vector in vectors),
        activation=0,
        epsilon=nodes.epsilon(norm),
        groups=rows,
    )
    return Patch({norm.outputs[0]: row_norms.shaped_like([y], x, facts)[0]})
