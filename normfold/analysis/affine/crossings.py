"""How a channel affine crosses an op that commutes with it. Each op says so once."""

from collections.abc import Callable, Iterable
from fractions import Fraction
from itertools import islice
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from normfold.analysis import layout as layouts
from normfold.analysis.affine.chains import ChannelAffine
from normfold.graph import nodes
from normfold.graph.facts import dims, shapes
from normfold.graph.facts.facts import Facts
from normfold.io import tensors
from normfold.io.tensors import Array
from normfold.ops.record import Trait
from normfold.ops.table import standard_ops
from normfold.remarks import Reason, Refusal

Moved: TypeAlias = ChannelAffine | None
"""An affine as it is on the other side of an op; None if it cannot cross."""
Crossing: TypeAlias = Callable[[ir.Node, ChannelAffine, Facts, bool], Moved]
_MAX_RUN = 4  # A channel shuffle is three layout ops, and a flatten may follow.
_MAX_SEARCH = 64  # Ops before a mean among which a convolution is looked for.
_QUANTIZERS = standard_ops(Trait.QUANTIZED, without=Trait.LINEAR)


def cross(
    node: ir.Node, affine: ChannelAffine, facts: Facts, *, forward: bool
) -> tuple[list[ir.Node], ChannelAffine]:
    """The affine as it is on the other side of the node, and all that it crossed, in order.

    In a channel shuffle it is per channel again only some layout ops later.
    """
    run, moved = [node], None
    if nodes.op(node) in nodes.LAYOUT_OPS:
        while (moved := _rearranged(run, affine, facts, forward)) is None and len(run) < _MAX_RUN:
            between = run[-1].outputs[0] if forward else nodes.operand(run[0])
            reader = nodes.sole_reader(between)
            other = reader if forward or reader is None else between.producer()
            if other is None or nodes.op(other) not in nodes.LAYOUT_OPS:
                break
            run = [*run, other] if forward else [other, *run]
    elif len(node.outputs) == 1 and (crossing := _CROSSINGS.get(nodes.op(node))):
        moved = crossing(node, affine, facts, forward)
    if moved is None:
        raise blocked_by(node)
    return run, moved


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


def _rearranged(run: list[ir.Node], affine: ChannelAffine, facts: Facts, forward: bool) -> Moved:
    if affine.axis is None:
        return affine
    if (shape := facts.shape(nodes.operand(run[0]))) is None or 0 in shape:
        return None
    if forward:
        shape = (*shape[: affine.axis], affine.scale.size, *shape[affine.axis :][1:])
    after = before = layouts.of_shape(shape)
    for node in run:
        if (changed := layouts.after(node, after, facts)) is None:
            return None
        after = changed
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


def _cast(node: ir.Node, affine: ChannelAffine, facts: Facts, forward: bool) -> Moved:
    """Only towards the more precise side."""
    before, after = facts.dtype(nodes.operand(node)), facts.dtype(node.outputs[0])
    return affine if tensors.holds(*((after, before) if forward else (before, after))) else None


def _pool(node: ir.Node, affine: ChannelAffine, facts: Facts, forward: bool) -> Moved:
    rank = facts.rank(nodes.operand(node))
    if rank is None or not affine.runs_along(1 - rank):
        return None
    if "Max" in node.op_type:
        return affine if (affine.scale > 0).all() else None
    counts_zeros = nodes.attribute(node, "count_include_pad") and (
        is_padded(node) or nodes.attribute(node, "ceil_mode")
    )
    return None if counts_zeros and affine.shifts else affine


def _reduce(node: ir.Node, affine: ChannelAffine, facts: Facts, forward: bool) -> Moved:
    rank, kind = facts.rank(nodes.operand(node)), node.op_type
    if rank is None or (axes := shapes.reduced_axes(node, rank, facts)) is None:
        return None
    if kind == "ReduceSum" and (affine.shifts or _is_half(node, facts)):
        return None
    if kind == "ReduceMean" and affine.shifts and _may_be_empty(nodes.operand(node), axes, facts):
        return None  # onnxruntime's mean of nothing is 0, whatever was added before.
    if kind in ("ReduceMax", "ReduceMin") and not (affine.scale > 0).all():
        return None
    if affine.axis is None:
        return affine
    keep = nodes.keeps_dims(node)
    surviving = [axis for axis in range(rank) if keep or axis not in axes]
    own = affine.axis + rank if forward else surviving[affine.axis]
    if own in axes:
        return None
    moved = surviving.index(own) - len(surviving) if forward else own - rank
    return ChannelAffine(affine.scale, affine.shift, moved)


def _may_be_empty(value: ir.Value, axes: Iterable[int], facts: Facts) -> bool:
    """A convolution on the way proves its sizes: it fails rather than give an empty image."""
    shape = facts.shape(value) or ()
    size = dims.product(shape[axis] for axis in axes)
    doubtful = {
        symbol
        for symbol in dims.parts(size).symbols
        if facts.may_be_zero(dims.Unknown(Fraction(1), (symbol,)))
    }
    earlier = [value]
    for item in islice(earlier, _MAX_SEARCH):
        if not doubtful or (source := item.producer()) is None:
            continue
        if nodes.op(source) in ("Conv", "ConvTranspose"):
            pixels = dims.product((facts.shape(item) or ())[2:])
            doubtful -= set(dims.parts(pixels).symbols)
        operands = filter(facts.is_activation, nodes.data_operands(source))
        earlier += [operand for operand in operands if operand not in earlier]
    return size == 0 or bool(doubtful)


def _rectifier(node: ir.Node, affine: ChannelAffine, facts: Facts, forward: bool) -> Moved:
    leaks_overflow = node.op_type != "Relu" and _is_half(node, facts)
    return affine if (affine.scale > 0).all() and not (affine.shifts or leaks_overflow) else None


def _resize(node: ir.Node, affine: ChannelAffine, facts: Facts, forward: bool) -> Moved:
    crops = nodes.attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return affine if not crops and _keeps_length(node, affine, facts) else None


def _pad(node: ir.Node, affine: ChannelAffine, facts: Facts, forward: bool) -> Moved:
    pads = facts.ints(node, "pads", 1)
    if not pads or min(pads) < 0 or not _keeps_length(node, affine, facts):
        return None
    if nodes.attribute(node, "mode", "constant") != "constant":
        return affine
    return affine if facts.pads_with_zeros(node) and not affine.shifts else None


def picked_channels(node: ir.Node, axis: int, facts: Facts) -> Array | None:
    """For an op that only copies elements: the input's channel behind each of the output's."""
    shape, kind = facts.shape(nodes.operand(node)) or (), nodes.op(node)
    if len(shape) < -axis or not isinstance(length := shape[axis], int):
        return None
    channels, rank = np.arange(length), len(shape)
    if kind == "Slice":
        starts, ends = facts.ints(node, "starts", 1), facts.ints(node, "ends", 2)
        axes, steps = facts.ints(node, "axes", 3), facts.ints(node, "steps", 4)
        if axes is None or not (axes or starts):
            return None
        sliced = [item % rank - rank for item in axes or range(len(starts or ()))]
        if axis not in sliced:
            return channels
        if not starts or not ends or steps is None or 0 in steps:
            return None
        if {len(starts), len(ends), len(steps or starts)} != {len(sliced)}:
            return None
        at = sliced.index(axis)
        channels = channels[starts[at] : ends[at] : steps[at] if steps else 1]
    elif kind == "Gather" and nodes.attribute(node, "axis", 0) % rank - rank == axis:
        indices = facts.small(node.inputs[1])
        if indices is None or (indices.ndim, indices.dtype.kind) != (1, "i"):
            return None
        if not ((-length <= indices) & (indices < length)).all():
            return None
        channels = channels[indices]
    elif kind == "SpaceToDepth" and axis == -3 and nodes.attribute(node, "mode", "DCR") == "DCR":
        channels = np.tile(channels, nodes.attribute(node, "blocksize") ** 2)
    elif kind in ("Tile", "Expand") and (output := facts.shape(node.outputs[0])):
        repeats = output[axis] if len(output) >= rank else None
        channels = np.resize(channels, repeats if isinstance(repeats, int) else 0)
    else:
        return None
    return channels if channels.size else None


def _copy(node: ir.Node, affine: ChannelAffine, facts: Facts, forward: bool) -> Moved:
    if affine.axis is None:
        return affine
    if (channels := picked_channels(node, affine.axis, facts)) is None:
        return None
    length = (facts.shape(nodes.operand(node)) or ())[affine.axis]
    assert isinstance(length, int)
    return affine.picked(channels) if forward else affine.unpicked(channels, length)


def _gather(node: ir.Node, affine: ChannelAffine, facts: Facts, forward: bool) -> Moved:
    rank, added = facts.rank(nodes.operand(node)), facts.rank(nodes.operand(node, 1))
    if facts.is_constant(node.inputs[0]) or not rank or added is None:
        return None
    behind = rank - 1 - nodes.attribute(node, "axis", 0) % rank  # Axes after the gathered one.
    if affine.axis is None or -affine.axis <= behind:
        return affine
    if -affine.axis > behind + (1 if forward else added):
        axis = affine.axis + (1 - added if forward else added - 1)
        return ChannelAffine(affine.scale, affine.shift, axis)
    return _copy(node, affine, facts, forward) if added == 1 else None


def _depth_to_space(node: ir.Node, affine: ChannelAffine, facts: Facts, forward: bool) -> Moved:
    if affine.axis != -3:
        return affine if affine.axis is None else None
    block = nodes.attribute(node, "blocksize") ** 2 or 1
    spread = np.tile if nodes.attribute(node, "mode", "DCR") == "DCR" else np.repeat
    length = affine.scale.size // block if forward else affine.scale.size
    targets = spread(np.arange(length), block)
    return affine.unpicked(targets, length) if forward else affine.picked(targets)


def _keeps_length(node: ir.Node, affine: ChannelAffine, facts: Facts) -> bool:
    if affine.axis is None:
        return True
    sides = facts.shape(nodes.operand(node)), facts.shape(node.outputs[0])
    lengths = dims.static(shape[affine.axis] for shape in sides if shape)
    return lengths == (affine.scale.size,) * 2


def _is_half(node: ir.Node, facts: Facts) -> bool:
    return facts.dtype(node.outputs[0]) in tensors.HALF_TYPES


_CROSSINGS: dict[str, Crossing] = {
    **dict.fromkeys(nodes.CASTS, _cast),
    **dict.fromkeys(("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"), _pool),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin"), _reduce),
    **dict.fromkeys(("Relu", "LeakyRelu", "PRelu"), _rectifier),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Pad": _pad,
    **dict.fromkeys(("Slice", "Tile", "Expand", "SpaceToDepth"), _copy),
    "Gather": _gather,
    "DepthToSpace": _depth_to_space,
}
