"""Pad an image whose channels are last, without the kernel that is 30 times slower.

CUDA's fast one pads only the last two axes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.patch import Operand, ints, make
from normfold.passes.jobs import Context
from normfold.passes.lower.pricing import Pricing

_PADS_AS_INPUT = 11  # The opset, from which Gather also counts from the end.
# The places that are repeated before an axis and behind it, for so many of each.
_BORDERS: dict[str, Callable[[int, int], tuple[Sequence[int], Sequence[int]]]] = {
    "reflect": lambda first, last: (range(first, 0, -1), range(-2, -2 - last, -1)),
    "edge": lambda first, last: ([0] * first, [-1] * last),
}


class Priced(NamedTuple):
    """A way to compute a tensor, and its microseconds."""

    result: Operand
    time: float


def with_channels_last(
    pad: ir.Node, x: ir.Value, axes: tuple[int, int], context: Context
) -> Priced | None:
    """What the Pad does to its own `axes`, done to the height and the width of x."""
    facts, pricing, y = context.facts, context.shared(Pricing), pad.outputs[0]
    amounts, shape = facts.ints(pad, "pads", 1) or (), facts.shape(x) or ()
    if facts.opset < _PADS_AS_INPUT or any(pad.inputs[3:]) or (len(amounts), len(shape)) != (8, 4):
        return None
    height, width = ((amounts[axis], amounts[axis + 4]) for axis in axes)
    if min(amounts) < 0 or sum(amounts) != sum(height) + sum(width):
        return None
    if (mode := nodes.attribute(pad, "mode", "constant")) in _BORDERS:
        result: Operand = x
        time = 0.0
        for axis, sides in ((1, height), (2, width)):
            if any(sides):
                result = _joined(result, axis, *_BORDERS[mode](*sides))
                time += pricing.kernel(y, "Concat with 32 more") + 2 * pricing.launch(y)
        return Priced(result, time)
    if mode != "constant" or not isinstance(channels := shape[-1], int):
        return None
    filled = _filled(x, channels, height, width, nodes.optional_operand(pad, 2))
    return Priced(filled, pricing.kernel(y, "Pad by 1"))


def _joined(x: Operand, axis: int, before: Sequence[int], behind: Sequence[int]) -> Operand:
    first, last = (
        [make("Gather", x, ints(places), axis=axis)] if places else []
        for places in (before, behind)
    )
    return make("Concat", *first, x, *last, axis=axis)


def _filled(
    x: ir.Value,
    channels: int,
    height: tuple[int, int],
    width: tuple[int, int],
    fill: ir.Value | None,
) -> Operand:
    """With the width and the channels as one axis. A -1 would not take an empty batch."""
    sizes = make("Shape", x)
    flat = make("Mul", make("Gather", sizes, ints([0, 1, 2])), ints([1, 1, channels]))
    amounts = ints([0, height[0], width[0] * channels, 0, height[1], width[1] * channels])
    padded = make("Pad", make("Reshape", x, flat), amounts, *filter(None, [fill]))
    return make("Reshape", padded, make("Add", sizes, ints([0, sum(height), sum(width), 0])))
