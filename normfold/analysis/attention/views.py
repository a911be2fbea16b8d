"""Follow a tensor through the ops that only move, repeat or scale its elements."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from normfold.analysis import layout as layouts
from normfold.analysis.attention.sizes import Sizes
from normfold.analysis.layout import Factor, Layout
from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.facts.dims import Shape
from normfold.graph.facts.facts import Facts
from normfold.io.tensors import FLOAT_TYPES
from normfold.ops import table
from normfold.ops.record import Trait

_TIED_THROUGH = nodes.LAYOUT_OPS | {"Expand", "Cast", "Concat", "Slice"}


class Cast(NamedTuple):
    """A change of type. The `scale` comes first, as it may be what makes the numbers fit."""

    to: ir.DataType
    scale: float = 1.0


@dataclass(frozen=True)
class View:
    """A tensor that holds the elements of another, but for a scale and a `cast`.

    Along a factor that its layout lacks they are repeated. With a `part`, it has a further factor,
    and only one index of that is meant: so it is with one projection for queries, keys and values.
    """

    value: ir.Value
    layout: Layout
    scale: float = 1.0
    part: tuple[Factor, int] | None = None
    cast: Cast | None = None

    @property
    def order(self) -> layouts.Axis:
        """Its factors as they lie in memory, less that of its `part`."""
        return tuple(f for f in layouts.flat(self.layout) if not self.part or f is not self.part[0])


def scaling(node: ir.Node, facts: Facts) -> tuple[ir.Value, float] | None:
    """x and k, if the node computes k·x for a constant number k above 0."""
    if nodes.op(node) not in ("Mul", "Div"):
        return None
    x, other = nodes.operands(node)
    if node.op_type == "Mul" and facts.scalar(x) is not None:
        x, other = other, x
    number = facts.scalar(other)
    if number is None or not 0 < number < float("inf"):
        return None
    return x, number if node.op_type == "Mul" else 1 / number


def tie_ahead(value: ir.Value, sizes: Sizes) -> None:
    """The next layer's weight may be all that tells the number of heads."""
    while (node := nodes.sole_reader(value)) and nodes.op(node) in nodes.LAYOUT_OPS:
        for dim in sizes.facts.shape(after := node.outputs[0]) or ():
            sizes.tie(dim, sizes.facts.required.get(dim, dim))
        sizes.tie_counts(value, after)
        value = after


def tie_behind(value: ir.Value, sizes: Sizes) -> None:
    """What the ops that make a tensor say of its sizes, for which the facts have other symbols."""
    facts = sizes.facts
    while (node := value.producer()) is not None:
        scaled, kind = scaling(node, facts), nodes.op(node)
        if not (
            scaled or kind in _TIED_THROUGH or Trait.KEEPS_SHAPE | Trait.NORM in table.of(node)
        ):
            return
        before = scaled[0] if scaled else nodes.operands(node)[-1 if kind == "Concat" else 0]
        if kind == "Concat" and (shape := facts.shape(value)):
            _tie_parts(node, shape, sizes)
        elif kind == "Transpose" and (shape := facts.shape(before)):
            moved = (shape[axis] for axis in nodes.permutation(node, len(shape)))
            for old, new in zip(facts.shape(value) or (), moved):
                sizes.tie(old, new)
        elif kind == "Reshape":
            sizes.tie_counts(before, value)
        value = before


def _tie_parts(concat: ir.Node, shape: Shape, sizes: Sizes) -> None:
    joined = nodes.attribute(concat, "axis", 0) % len(shape)
    for part in nodes.operands(concat):
        for axis, (whole, own) in enumerate(zip(shape, sizes.facts.shape(part) or ())):
            if axis != joined:
                sizes.tie(whole, own)


def earlier(view: View, sizes: Sizes, *, scaled: bool = True) -> list[View]:
    """The view, and each tensor behind it that it is a view of."""
    found = [view]
    while (node := found[-1].value.producer()) is not None:
        before = _before(node, found[-1], sizes)
        if before is None or (before.scale != 1 and not scaled):
            break
        found.append(before)
    return found


def later(view: View, sizes: Sizes) -> Iterator[View]:
    """The view, and what its only readers make of it by Reshapes and Transposes."""
    yield view
    while (node := nodes.sole_reader(view.value)) and nodes.op(node) in nodes.LAYOUT_OPS:
        if (layout := after(node, view.layout, sizes)) is None:
            return
        yield (view := View(node.outputs[0], layout))


def after(node: ir.Node, layout: Layout, sizes: Sizes) -> Layout | None:
    if node.op_type == "Transpose":
        return layouts.after(node, layout, sizes.facts)
    is_known = sizes.facts.shape(node.outputs[0]) is not None
    return layouts.regroup(layout, sizes.shape(node.outputs[0])) if is_known else None


def _before(node: ir.Node, view: View, sizes: Sizes) -> View | None:
    facts, kind, layout = sizes.facts, nodes.op(node), view.layout
    if scaled := scaling(node, facts):
        x, number = scaled
        if facts.rank(x) != len(layout):
            return None
        if view.cast:
            return replace(view, value=x, cast=Cast(view.cast.to, view.cast.scale * number))
        return replace(view, value=x, scale=view.scale * number)
    if not kind or not node.inputs or node.inputs[0] is None:
        return None
    if not facts.rank(x := nodes.operand(node)):
        return None
    shape = sizes.shape(x)
    if kind == "Transpose":
        order = nodes.permutation(node, len(layout))
        return replace(view, value=x, layout=tuple(layout[order.index(a)] for a in sorted(order)))
    if kind in nodes.LAYOUT_OPS:
        regrouped = layouts.regroup(layout, shape)
        return None if regrouped is None else replace(view, value=x, layout=regrouped)
    if kind == "Expand":
        axes = tuple(a if dim != 1 else () for a, dim in zip(layout[-len(shape) :], shape))
        is_proved = layouts.shape(axes) == shape
        return replace(view, value=x, layout=axes) if is_proved else None
    if view.part or view.cast:
        return None
    if kind == "Cast" and (dtype := facts.dtype(view.value)) and facts.dtype(x) in FLOAT_TYPES:
        is_own = dtype in FLOAT_TYPES and nodes.sole_reader(view.value)
        return replace(view, value=x, cast=Cast(dtype)) if is_own else None
    if picked := _picked(node, view.value, facts):
        axis, index, count = picked
        which = Factor(count)
        rest = layout[axis:] if kind == "Gather" else layout[axis + 1 :]
        whole = (which,) if kind == "Gather" else (which, *layout[axis])
        return View(x, (*layout[:axis], whole, *rest), view.scale, (which, index))
    return None


def _picked(node: ir.Node, value: ir.Value, facts: Facts) -> tuple[int, int, int] | None:
    """The axis, the index and the count, if the value is one of several equal parts of an input."""
    whole, shape = facts.shape(nodes.operand(node)) or (), facts.shape(value) or ()
    kind, axis = nodes.op(node), nodes.attribute(node, "axis", 0)
    if kind == "Gather" and facts.rank(nodes.operand(node, 1)) == 0:
        index, count = facts.scalar(node.inputs[1]), whole[axis]
        if index is None or not isinstance(count, int) or count < 2:
            return None
        return axis % len(whole), int(index) % count, count
    if kind == "Split" and len(node.outputs) > 1:
        is_even = all(facts.shape(part) == shape for part in node.outputs)
        is_fixed = is_even and len(shape) == len(whole) and isinstance(shape[axis], int)
        return (axis % len(whole), value.index() or 0, len(node.outputs)) if is_fixed else None
    if (cut := span(node, facts)) is not None and cut[1].step == 1 and cut[1]:
        axis, taken = cut
        count = dims.exact_quotient(whole[axis], len(taken))
        if isinstance(count, int) and count > 1 and taken.start % len(taken) == 0:
            return axis, taken.start // len(taken), count
    return None


def span(node: ir.Node, facts: Facts) -> tuple[int, range] | None:
    """The axis and the indices that a Slice takes, if it goes forward along one fixed axis."""
    if nodes.op(node) != "Slice" or not (shape := facts.shape(nodes.operand(node))):
        return None
    starts, ends = facts.ints(node, "starts", 1), facts.ints(node, "ends", 2)
    axes, steps = facts.ints(node, "axes", 3), facts.ints(node, "steps", 4)
    if not starts or not ends or len(starts) != 1 or axes is None or steps is None:
        return None
    axis, step = (axes[0] if axes else 0) % len(shape), steps[0] if steps else 1
    if not isinstance(length := shape[axis], int) or step < 1:
        return None
    return axis, range(length)[starts[0] : ends[0] : step]
