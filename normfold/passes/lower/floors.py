"""A bias and a Relu as one Max: Relu(x + b) == Max(x, −b) + b, and the next Conv takes the b."""

import math

import numpy as np
import onnx_ir as ir

from normfold.analysis.affine import chains
from normfold.analysis.affine.chains import ChannelAffine
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Constant, Made, Operand, Patch, copy_of, make
from normfold.io import tensors
from normfold.io.tensors import Array
from normfold.passes import weights
from normfold.passes.half.ranges import measured
from normfold.passes.jobs import Context
from normfold.passes.lower import sums


def as_a_max(conv: ir.Node, context: Context) -> Patch | None:
    """A positive scale before the Relu, as of a BatchNorm, goes into the weight in any case."""
    facts, y = context.facts, conv.outputs[0]
    if (found := _rectified(conv, facts)) is None:
        return None
    x, affine = found
    _, channels, *rest = weights.weight_shape(nodes.operand(conv, 1), facts)
    scale, shift = (np.broadcast_to(part, channels) for part in (affine.scale, affine.shift))
    source: Operand = x
    if (scale <= 0).any():
        source, scale = make("Mul", x, sums.per_channel(scale, x, facts)), np.ones_like(scale)
    floor = sums.per_channel(-shift / scale, x, facts)
    weight = weights.scaled(nodes.operand(conv, 1), scale.reshape(1, -1, *[1] * len(rest)), facts)
    if (bias := _bias_behind_a_max(conv, weight, floor, context)) is not None:
        return Patch({y: Made(copy_of(conv, {0: make("Max", source, floor), 1: weight, 2: bias}))})
    if (scale == 1).all():
        return None
    return Patch({y: Made(copy_of(conv, {0: make("Relu", make("Sub", x, floor)), 1: weight}))})


def _rectified(conv: ir.Node, facts: Facts) -> tuple[ir.Value, ChannelAffine] | None:
    """x and f, if a dense Conv is all that reads Relu(f(x))."""
    relu = nodes.operand(conv).producer()
    if relu is None or nodes.op(relu) != "Relu" or nodes.sole_reader(relu.outputs[0]) is not conv:
        return None
    is_plain = nodes.attribute(conv, "group", 1) == 1 and facts.opset >= 8
    are_stored = all(map(facts.is_constant, nodes.operands(conv)[1:]))
    source = nodes.operand(relu)
    if not (is_plain and are_stored and nodes.sole_reader(source) is relu):
        return None
    link, rank = chains.quiet_link(source.producer(), facts), facts.rank(source)
    if link is None or not rank or not (link.affine.shifts and link.affine.runs_along(1 - rank)):
        return None
    return (link.input, link.affine) if facts.shape(link.input) == facts.shape(source) else None


def _bias_behind_a_max(
    conv: ir.Node, weight: Operand, floor: Constant, context: Context
) -> Constant | None:
    """None if the Conv pads, or if its sum would grow: that is rounded before the bias is added."""
    facts, y = context.facts, conv.outputs[0]
    if any(nodes.attribute(conv, "pads", ())) or "SAME" in nodes.attribute(conv, "auto_pad", ""):
        return None
    # With the numbers as they are stored, so that their rounding cancels.
    taps, floors = _numbers(weight, context), _numbers(floor, context).reshape(-1)
    old = weights.exact(nodes.optional_operand(conv, 2), facts)
    new = old - taps.reshape(*taps.shape[:2], -1).sum(2) @ floors
    size = context.shared(measured).get(y) if context.recipe.converts else None
    usual = size.rms if size is not None and size.peak else 1  # A trained layer's unit.
    if _rms(new) > math.hypot(_rms(old), usual):
        return None
    return weights.rounded(new, facts.dtype(y) or ir.DataType.FLOAT)


def _numbers(operand: Operand, context: Context) -> Array:
    if isinstance(operand, Constant):
        return tensors.read(operand.tensor).astype(np.float64)
    assert isinstance(operand, ir.Value)
    return weights.exact(operand, context.facts)


def _rms(values: Array) -> float:
    return float(np.sqrt(np.square(values).mean()))
