"""A bias and a Relu as one Max: Relu(x + b) == Max(x, −b) + b, and the next Conv takes the b."""

import math

import numpy as np
import onnx_ir as ir

from normfold.analysis.affine import chains
from normfold.analysis.affine.chains import ChannelAffine
from normfold.graph import nodes
from normfold.graph.patch import Constant, Made, Operand, Patch, copy_of, make
from normfold.io import tensors
from normfold.io.tensors import Array
from normfold.passes import weights
from normfold.passes.half.ranges import measured
from normfold.passes.jobs import Context
from normfold.passes.lower import sums


def as_a_max(conv: ir.Node, context: Context) -> Patch | None:
    """A scale before the Relu, as of a BatchNorm, goes into the weight too if it is positive."""
    facts, y = context.facts, conv.outputs[0]
    if (found := _rectified(conv, context)) is None:
        return None
    x, affine = found
    _, channels, *rest = weights.weight_shape(nodes.operand(conv, 1), facts)
    scale, shift = (np.broadcast_to(part, channels) for part in (affine.scale, affine.shift))
    source: Operand = x
    if (scale <= 0).any():
        source, scale = make("Mul", x, sums.per_channel(scale, x, facts)), np.ones_like(scale)
    floor = sums.per_channel(-shift / scale, x, facts)
    weight = weights.scaled(nodes.operand(conv, 1), scale.reshape(1, -1, *[1] * len(rest)), facts)
    # With the numbers as they are stored, so that their rounding cancels.
    taps = _numbers(weight, context).reshape(-1, len(scale), math.prod(rest)).sum(2)
    old = weights.exact(nodes.optional_operand(conv, 2), facts)
    new = old - taps @ _numbers(floor, context).reshape(-1)
    # The Conv rounds its sum before the bias is added, so that sum must not grow.
    size = context.shared(measured).get(y) if context.recipe.converts else None
    usual = size.rms if size is not None and size.peak else 1  # A trained layer's unit.
    if _rms(new) > math.hypot(_rms(old), usual):
        return None
    bias = weights.rounded(new, facts.dtype(y) or ir.DataType.FLOAT)
    return Patch({y: Made(copy_of(conv, {0: make("Max", source, floor), 1: weight, 2: bias}))})


def _rectified(conv: ir.Node, context: Context) -> tuple[ir.Value, ChannelAffine] | None:
    """x and f, if a Conv that does not pad is all that reads Relu(f(x))."""
    facts, relu = context.facts, nodes.operand(conv).producer()
    if relu is None or nodes.op(relu) != "Relu" or nodes.sole_reader(relu.outputs[0]) is not conv:
        return None
    pads = any(nodes.attribute(conv, "pads", ())) or "SAME" in nodes.attribute(conv, "auto_pad", "")
    is_plain = not pads and nodes.attribute(conv, "group", 1) == 1 and facts.opset >= 8
    are_stored = all(map(facts.is_constant, nodes.operands(conv)[1:]))
    source = nodes.operand(relu)
    if not (is_plain and are_stored and nodes.sole_reader(source) is relu):
        return None
    link = chains.quiet_link(source.producer(), facts)
    rank = facts.rank(source)
    if link is None or not rank or not (link.affine.shifts and link.affine.runs_along(1 - rank)):
        return None
    return (link.input, link.affine) if facts.shape(link.input) == facts.shape(source) else None


def _numbers(operand: Operand, context: Context) -> Array:
    if isinstance(operand, Constant):
        return tensors.read(operand.tensor).astype(np.float64)
    assert isinstance(operand, ir.Value)
    return weights.exact(operand, context.facts)


def _rms(values: Array) -> float:
    return float(np.sqrt(np.square(values).mean()))
