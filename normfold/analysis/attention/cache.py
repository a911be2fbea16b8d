"""Recognise keys and values that are old ones with new ones behind them."""

from typing import NamedTuple

import onnx_ir as ir

from normfold.analysis import layout as layouts
from normfold.analysis.attention import views
from normfold.analysis.attention.sizes import Sizes
from normfold.analysis.attention.views import View
from normfold.analysis.layout import Axis
from normfold.graph import nodes

_POSITIONS = 2  # The axis, behind the batch and the heads.


class Grown(NamedTuple):
    """`whole` is a Concat of the `old` tensor and of what the `new` views hold."""

    whole: View
    old: View
    new: list[View]


class Cache(NamedTuple):
    """The positions of the keys are the `past` ones, and then the `added` ones."""

    keys: Grown
    values: Grown
    past: Axis
    added: Axis


def behind(keys: View, values: View, positions: Axis, sizes: Sizes) -> Cache | None:
    parts = [_parts(view, positions) for view in (keys, values)]
    if parts[0] is None or parts[1] is None:
        return None
    for ours, theirs in zip(parts[1], parts[0]):
        sizes.tie(sizes.shape(ours)[_POSITIONS], sizes.shape(theirs)[_POSITIONS])
    past, added = layouts.of_shape(tuple(sizes.shape(part)[_POSITIONS] for part in parts[0]))
    grown = []
    for whole, own in zip((keys, values), (parts[0], parts[1])):
        batch, heads, _, size = whole.layout
        old, new = (View(v, (batch, heads, axis, size)) for v, axis in zip(own, (past, added)))
        if any(layouts.shape(view.layout) != sizes.shape(view.value) for view in (old, new)):
            return None
        grown.append(Grown(whole, old, views.earlier(new, sizes, scaled=False)))
    return Cache(grown[0], grown[1], past, added)


def _parts(view: View, positions: Axis) -> list[ir.Value] | None:
    node, layout = view.value.producer(), layouts.resolved(view.layout)
    if node is None or nodes.op(node) != "Concat" or len(node.inputs) != 2:
        return None
    is_plain = len(layout) == 4 and not view.part and not view.cast
    is_along = nodes.attribute(node, "axis") % len(layout) == _POSITIONS
    is_cache = is_plain and is_along and layout[_POSITIONS] == layouts.leaves(positions)
    return nodes.operands(node) if is_cache else None
