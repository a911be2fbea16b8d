"""Which part of a padded image a scatter writes, for every size that the image may have."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from normfold.analysis.affine import repeats
from normfold.graph import nodes
from normfold.graph.facts import shapes
from normfold.graph.facts.dims import Dim
from normfold.graph.facts.facts import SLICE_END, Facts
from normfold.io.tensors import Array
from normfold.remarks import Reason, Refusal

_TURNING = frozenset({"Transpose", "Identity"})
SCATTERS = frozenset({"ScatterND", "ScatterElements"})
WRITING = _TURNING | SCATTERS  # Exporters turn the axis that they write on to the front.
VIEWS = WRITING | {"Slice"}  # They may also cut a part out, write into that and put it back.
# Positions that stand for the inside of an axis of unknown length. One would do for an axis
# alone; two also tell a diagonal from a whole side.
_STAND_INS = 2


def unproved() -> Refusal:
    return Refusal(Reason.PADDING, "a branch's border cannot be shown to hold only its bias")


@dataclass(frozen=True)
class _Axis:
    """A padded axis as cells: one for each position of the border, and one for the inside."""

    dim: Dim
    before: int
    after: int

    @property
    def length(self) -> int:
        return self.dim if isinstance(self.dim, int) else self.before + _STAND_INS + self.after

    @property
    def cells(self) -> Array:
        """The cell of each position."""
        positions = np.arange(self.length)
        past_inside = np.maximum(positions - (self.length - self.after - 1), 0)
        return np.asarray(np.minimum(positions, self.before) + past_inside)

    def sliced(self, node: ir.Node, facts: Facts) -> Array | None:
        """The positions that a Slice of only this axis takes, if no length changes their cells."""
        starts, ends = facts.ints(node, "starts", 1), facts.ints(node, "ends", 2)
        if not starts or not ends or starts[1:] or facts.ints(node, "steps", 4) not in ((), [1]):
            return None
        is_anchored = all(
            -self.after <= bound <= self.before or abs(bound) >= SLICE_END
            for bound in (*starts, *ends)
        )
        if is_anchored or isinstance(self.dim, int):
            return np.arange(self.length)[starts[0] : ends[0]]
        return None

    def holds(self, positions: Array) -> bool:
        """Whether these numbers name the same cells at every length."""
        if isinstance(self.dim, int):
            return bool(((-self.dim <= positions) & (positions < self.dim)).all())
        return bool(((-self.after <= positions) & (positions < self.before)).all())


class _Part(NamedTuple):
    """Masks of cells: those that some positions touch, and those that they fill."""

    touched: Array
    filled: Array


class Frame:
    """A padded image, and the cells of its border that have been written in full."""

    def __init__(
        self, padded: ir.Value, before: list[int], after: list[int], channels: int, facts: Facts
    ) -> None:
        self._padded, self._facts = padded, facts
        self._axes = list(map(_Axis, facts.shape(padded) or (), before, after))
        self._axes[1] = _Axis(channels, channels - 1, 0)  # Each channel is a cell.
        if any(axis.length <= axis.before + axis.after for axis in self._axes):
            raise unproved()  # The image is empty.
        self._inside: tuple[slice | int, ...] = (slice(None), slice(None), *before[2:])
        self._filled = np.zeros([axis.before + 1 + axis.after for axis in self._axes], bool)

    @property
    def is_written_over(self) -> bool:
        missing = ~self._filled
        missing[self._inside] = False
        return not missing.any()

    def written_up_to(self, end: ir.Value) -> list[tuple[Array, Array]]:
        """Of each write, the channels and the numbers put there. The two broadcast together."""
        if self._order(end) != self._order(self._padded):
            raise unproved()
        everything = np.ones_like(self._filled)
        return list(self._writes(end, self._padded, _Part(everything, everything), set()))

    def _order(self, value: ir.Value) -> list[int]:
        """The image's axis behind each axis of a view of it."""
        order = list(range(len(self._axes)))
        for item in reversed(list(nodes.upstream(value, VIEWS))):
            if (node := item.producer()) and nodes.op(node) == "Transpose":
                order = [order[axis] for axis in nodes.permutation(node, len(order))]
        return order

    def _writes(
        self, end: ir.Value, start: ir.Value, view: _Part, cut: set[int]
    ) -> Iterator[tuple[Array, Array]]:
        """Those between two values, which are a `view` of the image that is `cut` on some axes."""
        for value in takewhile(lambda item: item is not start, nodes.upstream(end, WRITING)):
            if (scatter := value.producer()) is None or nodes.op(scatter) not in SCATTERS:
                continue
            order, updates = self._order(value), nodes.operand(scatter, 2)
            numbers = repeats.numbers(updates, self._facts)
            if scatter.op_type == "ScatterND":
                positions = self._positions(nodes.operand(scatter, 1), order)
            elif numbers is not None:  # It is a ScatterND, once its axis is turned to the front.
                at = nodes.attribute(scatter, "axis", 0) % len(order)
                positions = [self._one_position(scatter, at, self._axes[order[at]])]
                order, numbers = [order.pop(at), *order], np.moveaxis(numbers, at, 0)
            else:
                raise unproved()
            named = set(order[: len(positions)])
            if named & cut or nodes.attribute(scatter, "reduction", "none") != "none":
                raise unproved()
            own = self._part(positions, order)
            part = _Part(own.touched & view.touched, own.filled & view.filled)
            if numbers is None:
                taken = self._taken_out(scatter, positions, order)
                yield from self._writes(updates, taken, part, cut | named)
            elif part.touched[self._inside].any():
                raise Refusal(Reason.PADDING, "a branch's border reaches into its image")
            else:
                self._filled |= part.filled
                yield self._channels(positions, order, numbers), numbers

    def _part(self, positions: list[Array], order: list[int]) -> _Part:
        axes = [self._axes[axis] for axis in order[: len(positions)]]
        lengths = [axis.length for axis in axes]
        distinct = np.unique(np.ravel_multi_index(positions, lengths, mode="wrap"))
        cells = [axis.cells[at] for axis, at in zip(axes, np.unravel_index(distinct, lengths))]
        sizes = reduce(np.multiply.outer, (np.bincount(axis.cells) for axis in axes))
        counts = np.zeros_like(sizes)
        np.add.at(counts, tuple(cells), 1)
        part = _Part(np.zeros_like(self._filled), np.zeros_like(self._filled))
        part.touched.transpose(order)[counts > 0] = True
        part.filled.transpose(order)[counts == sizes] = True
        return part

    def _channels(self, positions: list[Array], order: list[int], numbers: Array) -> Array:
        """The channel into which each of a ScatterND's updates goes."""
        if (at := order.index(1)) < len(positions):
            channels, behind = positions[at], len(order) - len(positions)
        else:
            channels, behind = np.arange(self._axes[1].length), len(order) - 1 - at
        channels = channels.reshape(*channels.shape, *[1] * behind)
        pairs = zip(channels.shape[::-1], numbers.shape[::-1])
        if any(a != b and 1 not in (a, b) for a, b in pairs):
            raise unproved()
        return channels

    def _taken_out(self, scatter: ir.Node, positions: list[Array], order: list[int]) -> ir.Value:
        """For a ScatterND that puts a slice of its own data back in its place: that slice."""
        data, axis = nodes.origin(nodes.operand(scatter), _TURNING), self._axes[order[0]]
        updates, everything = nodes.operand(scatter, 2), np.arange(axis.length)
        earlier = list(nodes.upstream(updates, WRITING))
        value, node, taken = earlier[-1], earlier[-1].producer(), None
        if data in earlier:  # An exporter has dropped a Slice that took it all.
            value, taken = data, everything
        elif node and nodes.op(node) == "Slice":
            whole, axes = nodes.operand(node), self._facts.ints(node, "axes", 3) or ()
            if (
                nodes.origin(whole, _TURNING) is data
                and [self._order(whole)[at % len(order)] for at in axes] == order[:1]
            ):
                taken = axis.sliced(node, self._facts)
        if taken is None or positions[1:] or not np.array_equal(taken, positions[0] % axis.length):
            raise unproved()
        is_renumbered = order[0] == 1 and taken.size < axis.length
        if is_renumbered or self._order(updates) != order:
            raise unproved()
        return value

    def _positions(self, indices: ir.Value, order: list[int]) -> list[Array]:
        """For each axis that the indices name, the positions on it. These broadcast together."""
        facts, node, shape = self._facts, indices.producer(), self._facts.shape(indices)
        if not shape or not isinstance(shape[-1], int) or not 0 < shape[-1] <= len(order):
            raise unproved()
        parts = [indices]
        if node and nodes.op(node) == "Concat" and len(node.inputs) == shape[-1]:
            is_last_axis = nodes.attribute(node, "axis") in (-1, len(shape) - 1)
            parts = nodes.operands(node) if is_last_axis else parts
        counted: list[Dim] = []
        found = []
        for column, axis in enumerate(self._axes[at] for at in order[: shape[-1]]):
            if len(parts) == shape[-1]:
                origin = partial(self._counting, axis=axis, lengths=counted)
                array = repeats.spread(parts[column], facts, origin)
            elif (array := repeats.stored(indices, facts)) is not None:
                array = array.take([column], -1, mode="clip")
                array = array if axis.holds(array) else None
            if array is None or array.shape[-1] != 1:
                raise unproved()
            found.append(array[..., 0])
        # Any other length might be 0 on some run, and then nothing would be written.
        unknown = Counter(dim for dim in shape if not isinstance(dim, int))
        if 0 in shape or unknown != Counter(counted):
            raise unproved()
        return found

    def _one_position(self, scatter: ir.Node, at: int, axis: _Axis) -> Array:
        """Of a ScatterElements that fills one position of its axis, as for `y[:, :, 0] = b`."""
        data, indices = (self._facts.shape(value) or () for value in nodes.operands(scatter)[:2])
        position = repeats.numbers(nodes.operand(scatter, 1), self._facts)
        is_whole = indices == (*data[:at], 1, *data[at + 1 :])
        if position is None or position.size > 1 or not is_whole or not axis.holds(position):
            raise unproved()
        return position.ravel()

    def _counting(self, value: ir.Value, axis: _Axis, lengths: list[Dim]) -> Array | None:
        """Fixed positions, or `arange(axis)[start:stop]`, whose length goes into `lengths`."""
        facts, node = self._facts, value.producer()
        if facts.is_constant(value):
            array = repeats.stored(value, facts)
            return array if array is not None and axis.holds(array) else None
        positions: Array | None = np.arange(axis.length)
        if node is not None and nodes.op(node) == "Slice":
            positions, node = axis.sliced(node, facts), nodes.operand(node).producer()
        if node is None or shapes.counts_up_to(node, facts) != axis.dim:
            return None
        lengths += facts.shape(value) or ()
        return positions
