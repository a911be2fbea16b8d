"""A border of fixed numbers around an image: a Pad, a Concat, or a Pad that is written over."""

from dataclasses import dataclass
from itertools import islice

import numpy as np
import onnx_ir as ir

from normfold.analysis.affine import repeats
from normfold.analysis.affine.frames import SCATTERS, WRITING, Frame, unproved
from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.facts.facts import Facts
from normfold.io.tensors import Array

LAST_OPS = frozenset({"Pad", "Concat", "Transpose", *SCATTERS})  # A border ends in one of these.
_MAX_RUN = 64  # Exporters spend up to six ops on each of a volume's six sides.


@dataclass(frozen=True)
class Border:
    """Its width before and after each axis, and the least and greatest number in each channel."""

    before: list[int]
    after: list[int]
    extremes: Array


def source(node: ir.Node, facts: Facts) -> ir.Value | None:
    """The image, if the node is the last of those that seem to put a border around it."""
    if nodes.op(node) == "Concat":
        rank = facts.rank(node.outputs[0])
        if not rank or nodes.attribute(node, "axis", 0) % rank < 2:
            return None
        images = [
            value
            for value in nodes.operands(node)
            if not facts.is_constant(value) and repeats.numbers(value, facts) is None
        ]
        return images[0] if len(images) == 1 else None
    *written, padded = islice(nodes.upstream(node.outputs[0], WRITING), _MAX_RUN)
    if (pad := padded.producer()) is None or nodes.op(pad) != "Pad":
        return None
    if written and all(nodes.op(value.producer()) not in SCATTERS for value in written):
        return None
    return nodes.operand(pad) if all(map(facts.is_constant, nodes.operands(pad)[1:])) else None


def border(node: ir.Node, channels: int, facts: Facts) -> Border:
    """For a node that has a `source`. Refuses what cannot be proved for every size of image."""
    if node.op_type == "Concat":
        return _joined(node, channels, facts)
    padded = nodes.origin(node.outputs[0], WRITING)
    pad = padded.producer()
    assert pad is not None
    before, after = _widths(pad, facts)
    written: list[tuple[Array, Array]] = []
    if pad is not node:
        frame = Frame(padded, before, after, channels, facts)
        written = frame.written_up_to(node.outputs[0])
    if any((*before, *after)) and (pad is node or not frame.is_written_over):
        given = nodes.optional_operand(pad, 2)
        fill = nodes.attribute(pad, "value", 0.0) if given is None else facts.scalar(given)
        if fill is None or nodes.attribute(pad, "mode", "constant") != "constant":
            raise unproved()
        written.append((np.arange(channels), np.array(fill)))
    return Border(before, after, _extremes(written, channels))


def _widths(pad: ir.Node, facts: Facts) -> tuple[list[int], list[int]]:
    rank = facts.rank(pad.outputs[0]) or 0
    pads, axes = facts.ints(pad, "pads", 1), facts.ints(pad, "axes", 3) or range(rank)
    if not pads or len(pads) != 2 * len(axes) or not all(-rank <= axis < rank for axis in axes):
        raise unproved()
    widths = np.zeros((2, rank), int)
    widths[:, list(axes)] = np.reshape(pads, (2, -1))
    if widths.min() < 0 or widths[:, :2].any():
        raise unproved()
    return widths[0].tolist(), widths[1].tolist()


def _joined(concat: ir.Node, channels: int, facts: Facts) -> Border:
    rank, image = facts.rank(concat.outputs[0]) or 0, source(concat, facts)
    axis = nodes.attribute(concat, "axis", 0) % rank
    before, after, written = [0] * rank, [0] * rank, []
    side = before
    for part in nodes.operands(concat):
        if part is image:
            side = after
            continue
        width = dims.static((facts.shape(part) or ())[axis : axis + 1])
        fill = repeats.numbers(part, facts)
        if not width or fill is None or fill.shape[1] not in (1, channels):
            raise unproved()
        side[axis] += width[0]
        written.append((np.arange(channels).reshape(-1, *[1] * (rank - 2)), fill))
    return Border(before, after, _extremes(written, channels))


def _extremes(written: list[tuple[Array, Array]], channels: int) -> Array:
    """Of pairs that broadcast: channels, and the numbers put into them."""
    if not written:
        return np.zeros((0, channels))
    least, greatest = np.full(channels, np.inf), np.full(channels, -np.inf)
    with np.errstate(invalid="ignore"):
        for pair in written:
            places, values = np.broadcast_arrays(*pair)
            np.minimum.at(least, places.ravel(), values.ravel().astype(np.float64))
            np.maximum.at(greatest, places.ravel(), values.ravel().astype(np.float64))
    return np.stack([least, greatest])
