"""Where each element of a tensor came from, through any Reshape and Transpose.

A tensor's elements are indexed by factors. A layout lists, for each axis, the factors that it
is made of, slowest first. Reshape splits and regroups factors; Transpose permutes axes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import dims, shapes
from normfold.graph.facts.dims import Dim, Shape
from normfold.graph.facts.facts import Facts
from normfold.io.tensors import Array


@dataclass(eq=False, slots=True)
class Factor:
    """One index of a tensor's elements, such as the group within a channel axis.

    A `free` one belongs to a parameter, until a broadcast ties it to factors of the data.
    """

    size: Dim
    free: bool = False
    parts: tuple["Factor", ...] = ()  # Filled in when it is split or tied.
    loose: bool = False  # Of a run-time parameter, which any rewrite broadcasts just as before.
    is_batch: bool = False  # Its size is the caller's to choose, whatever a constant suggests.


Axis: TypeAlias = tuple[Factor, ...]
Layout: TypeAlias = tuple[Axis, ...]


def of_shape(shape: Shape, *, free: bool = False, loose: bool = False) -> Layout:
    return tuple(() if dim == 1 else (Factor(dim, free, (), loose),) for dim in shape)


def leaves(factors: Iterable[Factor]) -> Axis:
    found: list[Factor] = []
    for factor in factors:
        if factor.parts:
            found += leaves(factor.parts)
        else:
            found.append(factor)
    return tuple(found)


def resolved(layout: Layout) -> Layout:
    return tuple(map(leaves, layout))


def flat(layout: Layout) -> Axis:
    return leaves(factor for axis in layout for factor in axis)


def size(factors: Iterable[Factor]) -> Dim:
    return dims.product(factor.size for factor in leaves(factors))


def shape(layout: Layout) -> Shape:
    return tuple(map(size, layout))


def after(node: ir.Node, layout: Layout, facts: Facts) -> Layout | None:
    """The layout of a layout op's output, or None if it cannot be proved."""
    if node.op_type == "Identity":
        return layout
    if node.op_type == "Transpose":
        order = nodes.permutation(node, len(layout))
        valid = sorted(order) == list(range(len(layout)))
        return tuple(layout[axis] for axis in order) if valid else None
    target = shapes.reshaped(node, facts.shape(nodes.operand(node)) or shape(layout), facts)
    return None if target is None else regroup(layout, target)


def regroup(layout: Layout, target: Shape) -> Layout | None:
    """Axes are matched from both ends; a single one left between them must take the rest."""
    pending = list(flat(layout))
    front: list[Axis] = []
    back: list[Axis] = []
    while len(front) < len(target) and (axis := _take(pending, target[len(front)], 0)) is not None:
        front.append(axis)
    while len(front) + len(back) + 1 < len(target):
        if (axis := _take(pending, target[-1 - len(back)], -1)) is None:
            return None
        back.insert(0, axis)
    if len(front) == len(target):
        return None if pending else tuple(front)
    have, want = size(pending), target[len(front)]
    if not pending or (isinstance(have, int) and isinstance(want, int) and have != want):
        return None
    return (*front, tuple(pending), *back)


def _take(pending: list[Factor], wanted: Dim, end: int) -> Axis | None:
    """Remove factors of this total size from one end of the list."""
    taken: list[Factor] = []
    for factor in pending[:: -1 if end else 1]:
        if wanted == 1:
            break
        if (rest := dims.exact_quotient(wanted, factor.size)) is None:
            if not (other := dims.exact_quotient(factor.size, wanted)):
                return None
            piece, remainder = Factor(wanted, factor.free), Factor(other, factor.free)
            factor.parts = (remainder, piece) if end else (piece, remainder)
            pending[:] = leaves(pending)
            factor, rest = piece, 1
        taken.append(factor)
        wanted = rest
    if wanted != 1:
        return None
    pending[:] = [factor for factor in pending if factor not in taken]
    return tuple(taken[:: -1 if end else 1])


def broadcast(first: Layout, second: Layout, assumed: dict[Dim, int]) -> Layout | None:
    """The layout of an elementwise op, or None if it would pair unrelated elements."""
    if first == second:
        return first
    rank = max(len(first), len(second))
    result = []
    for a, b in zip(((),) * (rank - len(first)) + first, ((),) * (rank - len(second)) + second):
        if a and b and not _tie(a, b, assumed):
            return None
        result.append(a or b)
    factors = flat(tuple(result))
    return tuple(result) if len(set(factors)) == len(factors) else None


def _tie(first: Axis, second: Axis, assumed: dict[Dim, int]) -> bool:
    while True:
        a, b = list(leaves(first)), list(leaves(second))
        while a and b and a[0] is b[0]:
            del a[0], b[0]
        if not a or not b:
            return not a and not b
        if not a[0].free:
            a, b = b, a
        if not a[0].free:
            return False
        mine, unknown = a[0], size(b)
        if len(a) == 1 and mine.loose and not isinstance(mine.size, int) and mine not in b:
            mine.parts = tuple(b)
            return True
        is_open = not isinstance(unknown, int) and not b[0].is_batch
        if len(a) == len(b) == 1 and isinstance(mine.size, int) and is_open:
            assumed[unknown] = b[0].size = mine.size  # The model only makes sense if they match.
        partners = _take(b, mine.size, 0)
        if partners is None and (pieces := _take(a, b[0].size, 0)) and len(pieces) == 1:
            mine, partners = pieces[0], (b[0],)
        if not partners or mine in partners:
            return False
        mine.parts = partners


@dataclass(frozen=True)
class Spread:
    """Numbers that vary along some factors and are the same along all others."""

    array: Array
    factors: Axis

    @classmethod
    def of(cls, array: Array, layout: Layout) -> "Spread":
        """From an array that broadcasts to a tensor with this layout."""
        axes = layout[len(layout) - array.ndim :]
        factors = tuple(f for length, axis in zip(array.shape, axes) if length != 1 for f in axis)
        return cls(array, factors)

    def tight(self) -> "Spread":
        """The same numbers, with one array axis for each factor that they really vary along."""
        factors = leaves(self.factors)
        array = self.array.reshape(_lengths(factors))
        varying = [i for i in range(array.ndim) if (array != array.take([0], i)).any()]
        index = tuple(slice(None) if i in varying else 0 for i in range(array.ndim))
        return Spread(np.asarray(array[index]), tuple(factors[i] for i in varying))

    def along(self, order: Sequence[Factor]) -> Array:
        """With an axis for each factor in `order`; it has length 1 where nothing varies."""
        own = leaves(self.factors)
        array = self.array.reshape(_lengths(own))
        array = array.transpose([own.index(factor) for factor in order if factor in own])
        return array.reshape(_lengths([f if f in own else Factor(1) for f in order]))

    def on(self, layout: Layout) -> Array | None:
        """As an array that broadcasts to a tensor with this layout, if there is one."""
        own, layout = set(leaves(self.factors)), resolved(layout)
        order = flat(layout)
        axes = [axis if own.intersection(axis) else () for axis in layout]
        lengths = dims.static(map(size, axes))
        if lengths is None or not own.issubset(order):
            return None
        full = {factor for axis in axes for factor in axis}
        filled = _lengths([factor if factor in full else Factor(1) for factor in order])
        return np.broadcast_to(self.along(order), filled).reshape(lengths)


def _lengths(factors: Sequence[Factor]) -> tuple[int, ...]:
    lengths = dims.static(factor.size for factor in factors)
    assert lengths is not None
    return lengths
