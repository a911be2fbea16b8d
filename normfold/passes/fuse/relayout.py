"""The Reshapes and Transposes that turn one layout into another."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial, reduce

from normfold.analysis import layout as layouts
from normfold.analysis.layout import Layout
from normfold.graph.patch import Operand, ints, make

Known = Sequence[tuple[Operand, Layout]]
"""Tensors whose shapes can be read at run time."""


class Inexpressible(Exception):
    """This way of writing the norm does not work out; another may."""


def relayout(
    x: Operand, source: Layout, target: Layout, known: Known, *, may_be_empty: bool = False
) -> Operand:
    """With `may_be_empty`, the Reshapes also work where a dynamic size is 0."""
    if source == target:
        return x
    known = [(x, source), *known]
    onward = partial(relayout, known=known, may_be_empty=may_be_empty)
    if layouts.flat(source) == layouts.flat(target):
        return _reshape(x, source, target, known, may_be_empty)
    if middle := _reordered(source, target):
        moved = _transpose(x, source, middle)
    elif middle := _reordered(target, source):
        return _transpose(onward(x, source, middle), middle, target)
    else:
        split = tuple((factor,) for factor in layouts.flat(source))
        middle = tuple((factor,) for factor in layouts.flat(target))
        moved = _transpose(onward(x, source, split), split, middle)
    return onward(moved, middle, target)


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


def _reshape(
    x: Operand, source: Layout, target: Layout, known: Known, may_be_empty: bool
) -> Operand:
    # An open size is 0 where the input has it in the same place, and otherwise -1.
    markers = (0 if axis in source[i : i + 1] else -1 for i, axis in enumerate(target))
    pairs = zip(layouts.shape(target), markers)
    sizes = [size if isinstance(size, int) else marker for size, marker in pairs]
    # Beside a size of 0, a -1 could be anything; and a computed 0 means "as in the input".
    is_ambiguous = -1 in sizes and sizes.count(-1) + sizes.count(0) > 1
    if may_be_empty and is_ambiguous:
        with suppress(Inexpressible):
            return make("Reshape", x, _computed_shape(target, known), allowzero=1)
    return make("Reshape", x, _shape(sizes, target, known))


def _computed_shape(target: Layout, known: Known) -> Operand:
    for value, layout in known:
        if layout == target:
            return make("Shape", value)
    shapes = [(make("Shape", value), layout) for value, layout in known]
    entries = []
    for axis in target:
        left = set(axis)
        terms: list[Operand] = []
        for shape, layout in shapes:
            for index, part in enumerate(layout):
                if left.issuperset(part) and not isinstance(layouts.size(part), int):
                    terms.append(make("Gather", shape, ints([index])))
                    left -= set(part)
        if not isinstance(rest := layouts.size(left), int):
            raise Inexpressible
        terms += [ints([rest])] if rest != 1 or not terms else []
        entries.append(reduce(lambda a, b: make("Mul", a, b), terms))
    return make("Concat", *entries, axis=0)


def _shape(sizes: list[int], target: Layout, known: Known) -> Operand:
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
