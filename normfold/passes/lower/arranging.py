"""Write the nodes that give a view of a tensor the layout that a kernel wants."""

from typing import TypeAlias

import onnx_ir as ir

from normfold.analysis import layout as layouts
from normfold.analysis.attention.views import View
from normfold.analysis.layout import Axis, Layout
from normfold.graph.facts import dims
from normfold.graph.facts.dims import Dim
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Made, Operand, Step, ints, make
from normfold.passes.fuse.relayout import Inexpressible, relayout

Lengths: TypeAlias = dict[tuple[ir.Graph | None, Dim], Operand]
"""Open sizes that have been read. With one of these for all layers, their masks come out alike."""


def is_in_order(view: View, target: Layout) -> bool:
    """Whether it needs no Transpose."""
    return view.order == tuple(f for f in layouts.flat(target) if f in view.order)


def nearest(trail: list[View], target: Layout) -> View:
    """The earliest view. It is a part of a larger tensor only if that saves a Transpose."""
    whole = [view for view in trail if view.part is None][-1]
    return trail[-1] if is_in_order(trail[-1], target) and not is_in_order(whole, target) else whole


class Arranger:
    """For one patch. Open sizes are read from the `measured` views."""

    def __init__(self, measured: list[View], lengths: Lengths, facts: Facts) -> None:
        self._measured, self._lengths, self._facts = measured, lengths, facts
        self._known = [(view.value, layouts.resolved(view.layout)) for view in measured]
        self._splits: dict[tuple[ir.Value, int, int], Step] = {}

    def arranged(self, view: View, target: Layout) -> Operand:
        return self.spread(*self._part(view), target)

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
        return make("Concat", *map(self._length, layout), axis=0)

    def _length(self, axis: Axis) -> Operand:
        size = layouts.size(axis)
        if isinstance(size, int):
            return ints([size])
        for view in self._measured:
            for at, held in enumerate(layouts.shape(view.layout)):
                if isinstance(times := dims.quotient(held, size), int):
                    key = view.value.graph, (self._facts.shape(view.value) or ())[at]
                    read = make("Gather", make("Shape", view.value), ints([at]))
                    length = self._lengths.setdefault(key, read)
                    return length if times == 1 else make("Div", length, ints([times]))
        if len(factors := layouts.leaves(axis)) > 1:
            return make("Mul", self._length(factors[:1]), self._length(factors[1:]))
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
