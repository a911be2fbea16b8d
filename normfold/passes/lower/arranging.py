"""Write the nodes that give a view of a tensor the layout that a kernel wants."""

from collections.abc import Mapping
from typing import TypeAlias

import onnx_ir as ir

from normfold.analysis import layout as layouts
from normfold.analysis.attention.views import View
from normfold.analysis.layout import Axis, Layout
from normfold.graph.facts import dims
from normfold.graph.facts.dims import Dim
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Made, Operand, Step, constant, ints, make
from normfold.passes.fuse.relayout import Inexpressible, relayout

_PARTIAL_SHAPE_OPSET = 15  # From here Shape takes a start and an end.

Lengths: TypeAlias = dict[tuple[ir.Graph | None, Dim], Operand]
"""Open sizes that have been read. With one of these for all layers, their masks come out alike."""


def is_in_order(view: View, target: Layout) -> bool:
    """Whether it needs no Transpose."""
    return view.order == tuple(f for f in layouts.flat(target) if f in view.order)


def earliest(trail: list[View]) -> list[View]:
    """The views to start from, the best last: whole tensors, whose open sizes can be read."""
    whole = [view for view in trail if view.part is None]
    return list(filter(_shows_its_sizes, whole)) or whole


def _shows_its_sizes(view: View) -> bool:
    return all(len(dims.parts(size).symbols) < 2 for size in layouts.shape(view.layout))


def nearest(trail: list[View], target: Layout) -> View:
    """The earliest view. It is a part of a larger tensor only if that saves a Transpose."""
    whole = earliest(trail)[-1]
    parts = [v for v in trail if v.part and _shows_its_sizes(v) and is_in_order(v, target)]
    return parts[-1] if parts and not is_in_order(whole, target) else whole


def size_of(value: ir.Value, axis: int, facts: Facts) -> Operand:
    """As a list of one."""
    if facts.opset < _PARTIAL_SHAPE_OPSET:
        return make("Gather", make("Shape", value), ints([axis]))
    return make("Shape", value, start=axis, end=axis + 1)


class Arranger:
    """For one patch. Open sizes are read from the `measured` views, or are `sums` of such."""

    def __init__(
        self,
        measured: list[View],
        lengths: Lengths,
        facts: Facts,
        sums: Mapping[Dim, tuple[Axis, Axis]] | None = None,
    ) -> None:
        self._measured, self._lengths, self._facts, self._sums = (
            measured,
            lengths,
            facts,
            sums or {},
        )
        self._known = [(view.value, layouts.resolved(view.layout)) for view in measured]
        self._splits: dict[tuple[ir.Value, int, int], Step] = {}

    def arranged(self, view: View, target: Layout) -> Operand:
        x, source = self._part(view)
        if view.cast and (dtype := self._facts.dtype(view.value)):
            x = x if view.cast.scale == 1 else make("Mul", x, constant(view.cast.scale, dtype))
            x = make("Cast", x, to=view.cast.to)
        return self.spread(x, source, target)

    def spread(self, x: Operand, source: Layout, target: Layout) -> Operand:
        """Repeated along the factors that the source lacks."""
        own = set(layouts.flat(source))
        if own == set(layouts.flat(target)):
            return self.moved(x, source, target)
        split = tuple((factor,) for factor in layouts.flat(target))
        had = tuple(axis if axis[0] in own else () for axis in split)
        lacking = tuple(() if axis in had else axis for axis in split)
        return self.moved(
            make("Expand", self.moved(x, source, had), self.shape(lacking)), split, target
        )

    def moved(self, x: Operand, source: Layout, target: Layout) -> Operand:
        return relayout(x, layouts.resolved(source), layouts.resolved(target), self._known)

    def shape(self, layout: Layout) -> Operand:
        if (fixed := dims.static(layouts.shape(layout))) is not None:
            return ints(fixed)
        return make("Concat", *map(self.length, layout), axis=0)

    def length(self, axis: Axis) -> Operand:
        size = layouts.size(axis)
        if isinstance(size, int):
            return ints([size])
        if size in self._sums:
            return make("Add", *map(self.length, self._sums[size]))
        for view in self._measured:
            for at, held in enumerate(layouts.shape(view.layout)):
                if isinstance(times := dims.quotient(held, size), int):
                    key = view.value.graph, (self._facts.shape(view.value) or ())[at]
                    length = self._lengths.setdefault(key, size_of(view.value, at, self._facts))
                    return length if times == 1 else make("Div", length, ints([times]))
        if len(factors := layouts.leaves(axis)) > 1:
            return make("Mul", self.length(factors[:1]), self.length(factors[1:]))
        raise Inexpressible

    def _part(self, view: View) -> tuple[Operand, Layout]:
        layout = layouts.resolved(view.layout)
        if view.part is None:
            return view.value, layout
        which, index = view.part
        at = next(at for at, axis in enumerate(layout) if layouts.leaves([which])[0] in axis)
        cut = layout[at].index(which)
        outer, inner = layout[at][:cut], layout[at][cut + 1 :]
        before = (*layout[:at], outer) if outer else layout[:at]
        x = self.moved(view.value, layout, (*before, (which, *inner), *layout[at + 1 :]))
        count, length = layouts.size([which]), layouts.size(inner)
        if not (isinstance(count, int) and isinstance(length, int)):
            raise Inexpressible
        step = Step("Split", [x], {"axis": len(before)}, count)
        if self._facts.opset >= 18:
            step.attributes["num_outputs"] = count
        step = self._splits.setdefault((view.value, count, length), step)
        return Made(step, index), (*before, inner, *layout[at + 1 :])
