"""How a channel affine crosses an op that commutes with it. Each op says so once."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from normfold.analysis import layout as layouts
from normfold.analysis.affines import ChannelAffine
from normfold.graph import dims, nodes, shapes, tensors
from normfold.graph.facts import Facts
from normfold.remarks import Reason, Refusal

Crossing: TypeAlias = Callable[[ir.Node, ChannelAffine, Facts, bool], ChannelAffine | None]
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")


def cross(node: ir.Node, affine: ChannelAffine, facts: Facts, *, forward: bool) -> ChannelAffine:
    """The affine as it is on the other side of the node's first input and only output."""
    crossing = _CROSSINGS.get(nodes.op(node)) if len(node.outputs) == 1 else None
    if crossing is None or (moved := crossing(node, affine, facts, forward)) is None:
        raise blocked_by(node)
    return moved


def blocked_by(node: ir.Node | None) -> Refusal:
    if node is not None and node.op_type in _QUANTIZERS:
        return Refusal(
            Reason.QUANTIZED,
            "a fold would cross the quantization of an activation",
            "run normfold before quantizing",
        )
    return Refusal(Reason.NO_LINEAR_NEIGHBOUR, "no linear op next to it can absorb it")


def is_padded(node: ir.Node) -> bool:
    kernel = nodes.attribute(node, "kernel_shape")
    automatic = nodes.attribute(node, "auto_pad", "").startswith("SAME")
    return any(nodes.attribute(node, "pads", ())) or (automatic and set(kernel or [0]) != {1})


def _rearranged(
    node: ir.Node, affine: ChannelAffine, facts: Facts, forward: bool
) -> ChannelAffine | None:
    if affine.axis is None:
        return affine
    if (shape := facts.shape(nodes.operand(node))) is None or 0 in shape:
        return None
    if forward:
        shape = (*shape[: affine.axis], affine.scale.size, *shape[affine.axis :][1:])
    before = layouts.of_shape(shape)
    if (after := layouts.after(node, before, facts)) is None:
        return None
    source, target = (before, after) if forward else (after, before)
    if len(source) < -affine.axis or layouts.size(source[affine.axis]) != affine.scale.size:
        return None
    scale, shift = (
        layouts.Spread(vector, source[affine.axis]).tight().on(target)
        for vector in (affine.scale, affine.shift)
    )
    if scale is None or shift is None:
        return None
    lengths = np.broadcast_shapes(scale.shape, shift.shape)
    axes = [index - len(lengths) for index, length in enumerate(lengths) if length != 1]
    return ChannelAffine.of(scale.ravel(), shift.ravel(), axes[0]) if len(axes) == 1 else None


def _cast(
    node: ir.Node, affine: ChannelAffine, facts: Facts, forward: bool
) -> ChannelAffine | None:
    """Only towards the more precise side."""
    before, after = facts.dtype(nodes.operand(node)), facts.dtype(node.outputs[0])
    return affine if tensors.holds(*((after, before) if forward else (before, after))) else None


def _pool(
    node: ir.Node, affine: ChannelAffine, facts: Facts, forward: bool
) -> ChannelAffine | None:
    rank = facts.rank(nodes.operand(node))
    if rank is None or not affine.runs_along(1 - rank):
        return None
    if "Max" in node.op_type:
        return affine if (affine.scale > 0).all() else None
    counts_zeros = nodes.attribute(node, "count_include_pad") and (
        is_padded(node) or nodes.attribute(node, "ceil_mode")
    )
    return None if counts_zeros and affine.shifts else affine


def _reduce(
    node: ir.Node, affine: ChannelAffine, facts: Facts, forward: bool
) -> ChannelAffine | None:
    rank, kind = facts.rank(nodes.operand(node)), node.op_type
    if rank is None or (axes := shapes.reduced_axes(node, rank, facts)) is None:
        return None
    if kind == "ReduceSum" and (affine.shifts or _is_half(node, facts)):
        return None
    if kind in ("ReduceMax", "ReduceMin") and not (affine.scale > 0).all():
        return None
    if affine.axis is None:
        return affine
    keep = nodes.attribute(node, "keepdims", 1)
    surviving = [axis for axis in range(rank) if keep or axis not in axes]
    own = affine.axis + rank if forward else surviving[affine.axis]
    if own in axes:
        return None
    moved = surviving.index(own) - len(surviving) if forward else own - rank
    return ChannelAffine(affine.scale, affine.shift, moved)


def _rectifier(
    node: ir.Node, affine: ChannelAffine, facts: Facts, forward: bool
) -> ChannelAffine | None:
    leaks_overflow = node.op_type != "Relu" and _is_half(node, facts)
    return affine if (affine.scale > 0).all() and not (affine.shifts or leaks_overflow) else None


def _resize(
    node: ir.Node, affine: ChannelAffine, facts: Facts, forward: bool
) -> ChannelAffine | None:
    crops = nodes.attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return affine if not crops and _keeps_length(node, affine, facts) else None


def _pad(node: ir.Node, affine: ChannelAffine, facts: Facts, forward: bool) -> ChannelAffine | None:
    pads, fill = facts.ints(node, "pads", 1), nodes.optional_operand(node, 2)
    if not pads or min(pads) < 0 or not _keeps_length(node, affine, facts):
        return None
    if nodes.attribute(node, "mode", "constant") != "constant":
        return affine
    value = nodes.attribute(node, "value", 0) if fill is None else facts.scalar(fill)
    return affine if value == 0 and not affine.shifts else None


def _slice(
    node: ir.Node, affine: ChannelAffine, facts: Facts, forward: bool
) -> ChannelAffine | None:
    steps = facts.ints(node, "steps", 4)
    in_order = steps is not None and min(steps, default=1) > 0
    return affine if in_order and _keeps_length(node, affine, facts) else None


def _keeps_length(node: ir.Node, affine: ChannelAffine, facts: Facts) -> bool:
    if affine.axis is None:
        return True
    sides = facts.shape(nodes.operand(node)), facts.shape(node.outputs[0])
    lengths = dims.static(shape[affine.axis] for shape in sides if shape)
    return lengths == (affine.scale.size,) * 2


def _is_half(node: ir.Node, facts: Facts) -> bool:
    return facts.dtype(node.outputs[0]) in tensors.HALF_TYPES


_CROSSINGS: dict[str, Crossing] = {
    **dict.fromkeys(nodes.LAYOUT_OPS, _rearranged),
    **dict.fromkeys(nodes.CASTS, _cast),
    **dict.fromkeys(("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"), _pool),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin"), _reduce),
    **dict.fromkeys(("Relu", "LeakyRelu", "PRelu"), _rectifier),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Pad": _pad,
    "Slice": _slice,
}
