"""A tensor that only Slices and Gathers read is split into parts, much as by one Split."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.analysis.affine import crossings
from normfold.analysis.affine.chains import ChannelAffine
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.io.tensors import Array

_PICKERS = ("Slice", "Gather")
_MAX_DEPTH = 512  # Slices of Slices. A patch is walked by recursion, which Python ends at 1,000.


@dataclass(frozen=True)
class Picks:
    """All that is taken of one tensor. `parts` has that tensor's channel behind each of theirs."""

    whole: ir.Value
    axis: int
    pickers: list[ir.Node]  # Each after the one that it reads.
    parts: dict[ir.Value, Array]
    takers: Array  # How often each channel is taken.

    def widened(self, part: ir.Value, affine: ChannelAffine) -> ChannelAffine | None:
        """An affine of a part as one of the whole; None if that would change another part."""
        channels = self.parts.get(part)
        if channels is None or not affine.fits(self.axis, channels.size):
            return None
        if (((affine.scale != 1) | (affine.shift != 0)) & (self.takers[channels] > 1)).any():
            return None
        return self.joined({part: affine})

    def joined(self, affines: dict[ir.Value, ChannelAffine]) -> ChannelAffine:
        """Each must be one that can be `widened`."""
        scale, shift = np.ones(self.takers.size), np.zeros(self.takers.size)
        for part, affine in affines.items():
            scale[self.parts[part]], shift[self.parts[part]] = affine.scale, affine.shift
        return ChannelAffine.of(scale, shift, self.axis)


class KnownPicks:
    """Remembers how tensors were sliced, so that n parts do not each look at all the others.

    Edits can outdate an answer, so it serves only to rule a rewrite out.
    """

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._known: dict[tuple[ir.Value, int], Picks | None] = {}

    def around(self, part: ir.Value, axis: int) -> Picks | None:
        """Those of the tensor from which the Slices and Gathers before a value start."""
        earlier = [part]
        while (earlier[-1], axis) not in self._known:
            node = earlier[-1].producer()
            if node is not None and _taken(node, axis, self._facts) is not None:
                earlier.append(nodes.operand(node))
            elif earlier[1:]:
                self._known[earlier[-1], axis] = picks_of(earlier[-1], axis, self._facts)
            else:
                return None
        found = self._known[earlier[-1], axis]
        self._known |= {(value, axis): found for value in earlier}
        return found


def picks_of(whole: ir.Value, axis: int, facts: Facts) -> Picks | None:
    """None unless several parts are taken of it, and nothing else reads it."""
    shape = facts.shape(whole) or ()
    if len(shape) < -axis or not isinstance(length := shape[axis], int):
        return None
    pickers: list[ir.Node] = []
    parts: dict[ir.Value, Array] = {}
    pending = [(whole, np.arange(length), 0)]
    for value, channels, depth in pending:
        found = _taken_by_each(value, axis, facts) if depth < _MAX_DEPTH else {}
        if not found:
            parts[value] = channels
        pickers += found
        pending += [(node.outputs[0], channels[taken], depth + 1) for node, taken in found.items()]
    if len(parts) < 2:
        return None
    takers = np.bincount(np.concatenate(list(parts.values())), minlength=length)
    return Picks(whole, axis, pickers, parts, takers)


def _taken_by_each(value: ir.Value, axis: int, facts: Facts) -> dict[ir.Node, Array]:
    """The channels that each reader takes; nothing if the value is also needed as a whole."""
    found = {}
    for node in nodes.readers(value):
        is_own = node.graph is value.graph and node.inputs[0] is value
        if not is_own or (taken := _taken(node, axis, facts)) is None:
            return {}
        found[node] = taken
    return {} if value.is_graph_output() else found


def _taken(node: ir.Node, axis: int, facts: Facts) -> Array | None:
    return crossings.picked_channels(node, axis, facts) if nodes.op(node) in _PICKERS else None
