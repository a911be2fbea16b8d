"""How each linear op takes in a channel affine: one on its output, or one on its input."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from normfold.analysis.affine import crossings
from normfold.analysis.affine.chains import IDENTITY, ChannelAffine
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Made, Operand, copy_of, make
from normfold.io import tensors
from normfold.io.tensors import Array
from normfold.passes import weights
from normfold.remarks import Reason, Refusal

OfOutput: TypeAlias = Callable[[ir.Node, ChannelAffine, Facts], Operand]
"""Computes affine(node(x))."""
OfInput: TypeAlias = Callable[[ir.Node, Operand, ChannelAffine, Facts], tuple[Made, ChannelAffine]]
"""Computes node(affine(x)), but for a shift of the output that the node has no bias to hold."""


def plain(x: Operand, affine: ChannelAffine, dtype: ir.DataType) -> Operand:
    """The affine as a Mul and an Add, or as much of that as it needs."""
    if affine.scales:
        scale, _ = affine.scale_only().broadcastable()
        x = make("Mul", x, weights.rounded_scale(scale, dtype))
    if affine.shifts:
        _, shift = affine.shift_only().broadcastable()
        x = make("Add", x, weights.rounded(shift, dtype))
    return x


def float_type(value: ir.Value, facts: Facts) -> ir.DataType:
    dtype = facts.dtype(value)
    if dtype is None or dtype not in tensors.FLOAT_TYPES:
        raise Refusal(Reason.SHAPE_UNKNOWN, f"the type of '{value.name}' cannot be worked out")
    return dtype


def _require_axis(affine: ChannelAffine, axis: int, length: int, node: ir.Node) -> None:
    if not affine.fits(axis, length):
        raise Refusal(
            Reason.NOT_PER_CHANNEL, f"it does not run along the channels of the {node.op_type}"
        )


def _along(vector: Array, axis: int, rank: int) -> Array:
    return vector.reshape([-1 if index == axis % rank else 1 for index in range(rank)])


def _new_bias(
    node: ir.Node, scale: Array | float, shift: Array, length: int, facts: Facts
) -> dict[int, Operand]:
    given = nodes.optional_operand(node, 2)
    if not np.any(shift) and (given is None or np.all(scale == 1)):
        return {}
    old = weights.exact(given, facts)
    if old.ndim and old.shape[-1] not in (1, length):
        raise Refusal(Reason.NOT_PER_CHANNEL, f"the {node.op_type}'s bias does not fit its weight")
    bias = old * scale + shift + np.zeros(length)
    return {2: weights.rounded(bias, float_type(node.outputs[0], facts))}


def _groups(conv: ir.Node, shape: tuple[int, ...]) -> int:
    groups = int(nodes.attribute(conv, "group", 1))
    if groups < 1 or shape[0] % groups or len(shape) < 3:
        raise Refusal(Reason.NOT_PER_CHANNEL, f"the {conv.op_type}'s weight does not fit it")
    return groups


def _per_group(vector: Array, groups: int, shape: tuple[int, ...]) -> Array:
    """Channels that a weight holds on its second axis, in groups that split its first."""
    if vector.size > 1:
        vector = vector.reshape(groups, -1).repeat(1 if groups == 1 else shape[0] // groups, 0)
    return vector.reshape(*np.atleast_2d(vector).shape, *[1] * (len(shape) - 2))


def _conv_output(conv: ir.Node, affine: ChannelAffine, facts: Facts) -> Operand:
    """a · Conv(x, W, b) + c == Conv(x, a · W, a · b + c)."""
    weight = nodes.operand(conv, 1)
    shape = weights.weight_shape(weight, facts)
    groups, transposed = _groups(conv, shape), conv.op_type == "ConvTranspose"
    channels = shape[1] * groups if transposed else shape[0]
    _require_axis(affine, 1 - len(shape), channels, conv)
    scale = affine.scale_only().scale
    factor = _per_group(scale, groups, shape) if transposed else _along(scale, 0, len(shape))
    bias = _new_bias(conv, affine.scale, affine.shift, channels, facts)
    return Made(copy_of(conv, {1: weights.scaled(weight, factor, facts), **bias}))


def _conv_input(
    conv: ir.Node, x: Operand, affine: ChannelAffine, facts: Facts
) -> tuple[Made, ChannelAffine]:
    """Conv(a · x + c, W, b) == Conv(x, a · W, b + ΣW · c), where every window sees all of c."""
    weight = nodes.operand(conv, 1)
    shape = weights.weight_shape(weight, facts)
    groups, transposed = _groups(conv, shape), conv.op_type == "ConvTranspose"
    _require_axis(affine, 1 - len(shape), shape[0] if transposed else shape[1] * groups, conv)
    pointwise = set(shape[2:]) == {1} and not any(nodes.attribute(conv, "pads", ()))
    if affine.shifts and (transposed or (crossings.is_padded(conv) and not pointwise)):
        raise Refusal(
            Reason.PADDING, f"the zeros that the next {conv.op_type} adds would not get its shift"
        )
    scale = affine.scale_only().scale
    factor = _along(scale, 0, len(shape)) if transposed else _per_group(scale, groups, shape)
    changes: dict[int, Operand] = {0: x, 1: weights.scaled(weight, factor, facts)}
    if affine.shifts:
        offset = _weighted_sums(weight, _per_group(affine.shift, groups, shape), 0, facts)
        changes |= _new_bias(conv, 1.0, offset, shape[0], facts)
    return Made(copy_of(conv, changes)), IDENTITY


def _weighted_sums(weight: ir.Value, shift: Array, kept_axis: int, facts: Facts) -> Array:
    tensor = weights.float_tensor(weight, facts)
    shape = tensors.dims(tensor)
    others = tuple(axis for axis in range(len(shape)) if axis != kept_axis)
    sums = np.zeros(shape[kept_axis])
    for span, piece in tensors.exact_pieces(tensor):
        sums[span if kept_axis == 0 else ...] += (piece * tensors.rows_of(shift, span)).sum(others)
    return sums


def _matrix_side(node: ir.Node, facts: Facts) -> tuple[int, int]:
    """Which operand of a Gemm or MatMul is the weight, and which of its axes is summed over."""
    side = 0 if facts.is_constant(node.inputs[0]) else 1
    weight = nodes.operand(node, side)
    is_computed = nodes.op(weight.producer()) and not facts.is_constant(weight)
    if is_computed and not weights.is_quantized(weight):
        raise crossings.blocked_by(node)
    transposed = bool(nodes.attribute(node, "transB" if side else "transA"))
    return side, -2 if bool(side) != transposed else -1


def _matrix_output(node: ir.Node, affine: ChannelAffine, facts: Facts) -> Operand:
    """a · (x·W + b) + c == x·(a · W) + (a · b + c)."""
    side, summed = _matrix_side(node, facts)
    weight, free = nodes.operand(node, side), -3 - summed
    shape = weights.weight_shape(weight, facts)
    is_vector = not side and facts.rank(nodes.operand(node, 1)) in (1, None)
    _require_axis(affine, -1 if side else 0 if is_vector else -2, shape[free], node)
    factor = _along(affine.scale_only().scale, free, len(shape))
    changes = {side: weights.scaled(weight, factor, facts)}
    if node.op_type == "MatMul":
        product = Made(copy_of(node, changes))
        return plain(product, affine.shift_only(), float_type(node.outputs[0], facts))
    return _gemm(node, changes, affine, facts)


def _gemm(node: ir.Node, changes: dict[int, Operand], affine: ChannelAffine, facts: Facts) -> Made:
    given = nodes.optional_operand(node, 2)
    if not affine.shifts and (given is None or not affine.scales):
        return Made(copy_of(node, changes))
    old = weights.exact(given, facts) * nodes.attribute(node, "beta", 1.0)
    scale, shift = affine.broadcastable()
    if any(a != b and 1 not in (a, b) for a, b in zip(old.shape[::-1], scale.shape[::-1])):
        raise Refusal(Reason.NOT_PER_CHANNEL, "the Gemm's bias does not fit its weight")
    bias = weights.rounded(np.atleast_1d(old * scale + shift), float_type(node.outputs[0], facts))
    return Made(copy_of(node, {**changes, 2: bias}, beta=None))


def _matrix_input(
    node: ir.Node, x: Operand, affine: ChannelAffine, facts: Facts
) -> tuple[Made, ChannelAffine]:
    """(a · x + c)·W == x·(a · W) + c·W."""
    side, summed = _matrix_side(node, facts)
    weight = nodes.operand(node, side)
    shape = weights.weight_shape(weight, facts)
    if not side or (affine.shifts and len(shape) > 2):
        raise crossings.blocked_by(node)
    _require_axis(affine, -2 if nodes.attribute(node, "transA") else -1, shape[summed], node)
    factor = _along(affine.scale_only().scale, summed, len(shape))
    changes = {0: x, 1: weights.scaled(weight, factor, facts)}
    offset = IDENTITY
    if affine.shifts:
        sums = _weighted_sums(weight, _along(affine.shift, summed, 2), -1 - summed, facts)
        offset = ChannelAffine.of(1.0, sums * nodes.attribute(node, "alpha", 1.0), -1)
    if node.op_type == "MatMul":
        return Made(copy_of(node, changes)), offset
    return _gemm(node, changes, offset, facts), IDENTITY


def _norm_output(norm: ir.Node, affine: ChannelAffine, facts: Facts) -> Operand:
    """a · (γ·z + β) + c == (a · γ)·z + (a · β + c)."""
    kind, dtype = norm.op_type, float_type(norm.outputs[0], facts)
    gain = weights.exact(nodes.operand(norm, 1), facts)
    bias = weights.exact(nodes.optional_operand(norm, 2), facts)
    per_group = kind == "GroupNormalization" and facts.opset < 21
    if per_group or any(map(nodes.is_used, norm.outputs[1:])) or bias.shape not in ((), gain.shape):
        raise crossings.blocked_by(norm)
    if kind in ("InstanceNormalization", "GroupNormalization"):
        _require_axis(affine, 1 - (facts.rank(norm.outputs[0]) or 0), gain.size, norm)
        scale, shift = affine.scale, affine.shift
    else:
        axis = affine.axis if affine.axis is not None and gain.ndim >= -affine.axis else 0
        _require_axis(affine, axis, gain.shape[axis] if gain.ndim else 1, norm)
        scale, shift = affine.broadcastable()
    changes: dict[int, Operand] = {}
    if affine.scales:
        changes[1] = weights.rounded_scale(gain * scale, dtype)
    if kind == "RMSNormalization":
        return plain(Made(copy_of(norm, changes)), affine.shift_only(), dtype)
    if affine.shifts or bias.ndim:
        changes[2] = weights.rounded(bias * scale + shift + np.zeros(gain.shape), dtype)
    return Made(copy_of(norm, changes))


OF_OUTPUT: dict[str, OfOutput] = {
    **dict.fromkeys(("Conv", "ConvTranspose"), _conv_output),
    **dict.fromkeys(("Gemm", "MatMul"), _matrix_output),
    **dict.fromkeys(nodes.FUSED_NORMS, _norm_output),
}
OF_INPUT: dict[str, OfInput] = {
    **dict.fromkeys(("Conv", "ConvTranspose"), _conv_input),
    **dict.fromkeys(("Gemm", "MatMul"), _matrix_input),
}
