"""The Reshapes and Transposes that turn one layout into another."""

from collections.abc import Sequence

from normfold.analysis import layout as layouts
from normfold.analysis.layout import Layout
from normfold.graph.patch import Operand, ints, make

Known = Sequence[tuple[Operand, Layout]]
"""Tensors whose shapes can be read at run time."""


class Inexpressible(Exception):
    """This way of writing the norm does not work out; another may."""


def relayout(x: Operand, source: Layout, target: Layout, known: Known) -> Operand:
    if source == target:
        return x
    known = [(x, source), *known]
    if layouts.flat(source) == layouts.flat(target):
        return make("Reshape", x, _shape(source, target, known))
    if middle := _reordered(source, target):
        moved = _transpose(x, source, middle)
    elif middle := _reordered(target, source):
        return _transpose(relayout(x, source, middle, known), middle, target)
    else:
        split = tuple((factor,) for factor in layouts.flat(source))
        middle = tuple((factor,) for factor in layouts.flat(target))
        moved = _transpose(relayout(x, source, split, known), split, middle)
    return relayout(moved, middle, target, known)


def _reordered(layout: Layout, like: Layout) -> Layout | None:
    """The layout's own axes in an order that runs through the elements as `like` does."""
    if len(layout) == len(like) and set(layout) == set(like):
        return like
    order = layouts.flat(like)
    moving = iter(sorted(filter(None, layout), key=lambda axis: order.index(axis[0])))
    result = tuple(next(moving) if axis else axis for axis in layout)
    return result if layouts.flat(result) == order else None


def _transpose(x: Operand, source: Layout, target: Layout) -> Operand:
    units = (index for index, axis in enumerate(source) if not axis)
    return make("Transpose", x, perm=[source.index(a) if a else next(units) for a in target])


def _shape(source: Layout, target: Layout, known: Known) -> Operand:
    sizes = [
        size
        if isinstance(size := layouts.size(axis), int)
        else 0
        if axis in source[i : i + 1]
        else -1
        for i, axis in enumerate(target)
    ]
    if sizes.count(-1) <= 1:
        return ints(sizes)
    for value, layout in known:
        if layout == target:
            return make("Shape", value)
    entries: list[Operand] = []
    for axis, size in zip(target, sizes):
        holders = [(value, layout.index(axis)) for value, layout in known if axis in layout]
        if size == -1 and holders:
            entries.append(make("Gather", make("Shape", holders[0][0]), ints([holders[0][1]])))
            sizes[len(entries) - 1] = 0
        else:
            entries.append(ints([size]))
    if sizes.count(-1) > 1:
        raise Inexpressible
    return make("Concat", *entries, axis=0)
