"""The ways in which a standard op can be laid over a norm's set of elements."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from normfold.analysis import layout as layouts
from normfold.analysis.layout import Axis, Layout
from normfold.analysis.norms.find import Norm


@dataclass(frozen=True)
class Form:
    """One op over a norm's elements. It reads `layout`, and its scale and bias are `parameters`.

    A scale or shift that does not fit those is applied afterwards, in the layout `stage`.
    """

    op_type: str
    layout: Layout
    parameters: Layout
    stage: Layout
    attributes: dict[str, int] = field(default_factory=dict, compare=False)
    via: Layout | None = None  # A layout that the input takes on its way to the op.


def forms(norm: Norm, template: Layout) -> Iterator[Form]:
    """Forms that keep as much as they can of a layout in which the graph has the tensor."""
    grouped = _grouped(norm, template) if norm.centred and norm.rank_is_known else None
    stage, is_split = None, any(map(norm.is_mixed, template))
    if is_split and grouped is not None:
        batch, channels, *rest = stage = grouped
        groups = tuple(factor for factor in channels if factor not in norm.reduced)
        template = (batch, groups, channels[len(groups) :] + layouts.flat(tuple(rest)))
    elif is_split:
        template = tuple((factor,) for factor in layouts.flat(template))
    yield _trailing(norm, template, stage)
    if norm.centred and (is_split or norm.rank_is_known):
        yield from _instance(norm, template, stage)
    if grouped is not None:
        count = layouts.size(factor for factor in grouped[1] if factor not in norm.reduced)
        if isinstance(count, int):
            yield Form("GroupNormalization", grouped, grouped[1:2], grouped, {"num_groups": count})
            if count == 1:
                rows = (grouped[0], (), layouts.flat(grouped[1:]))
                yield Form("InstanceNormalization", rows, ((),), grouped)


def _trailing(norm: Norm, template: Layout, stage: Layout | None) -> Form:
    first = next(index for index, axis in enumerate(template) if norm.is_reduced(axis))
    layout = template
    if any(map(norm.is_kept, template[first:])):
        outer = tuple(axis for axis in template if not norm.is_reduced(axis))
        layout, first = outer + tuple(filter(norm.is_reduced, template)), len(outer)
    op_type = "LayerNormalization" if norm.centred else "RMSNormalization"
    return Form(op_type, layout, layout[first:], stage or layout, {"axis": first - len(layout)})


def _instance(norm: Norm, template: Layout, stage: Layout | None) -> Iterator[Form]:
    layout = template
    fits = len(template) > 2 and not any(map(norm.is_reduced, template[:2]))
    if not fits or any(map(norm.is_kept, template[2:])):
        *batch, channels = list(filter(norm.is_kept, template)) or [()]
        layout = (layouts.flat(tuple(batch)), channels, *filter(norm.is_reduced, template))
    if isinstance(layouts.size(layout[1]), int):
        yield Form("InstanceNormalization", layout, layout[1:2], stage or layout)


def _grouped(norm: Norm, template: Layout) -> Layout | None:
    """[batch, channels, …], where the channels are whole groups, one after the other."""
    mixed, kept = list(filter(norm.is_mixed, template)), list(filter(norm.is_kept, template))
    channels = mixed[0] if len(mixed) == 1 else None if mixed else _only_group(norm, template)
    if channels is None or len(kept) > 1 or not isinstance(layouts.size(channels), int):
        return None
    inside = [factor in norm.reduced for factor in channels]
    rest = [axis for axis in template if norm.is_reduced(axis) and axis != channels]
    if inside != sorted(inside):
        return None
    layout = (kept[0] if kept else (), channels, *rest)
    return template if template[:2] == layout[:2] else layout


def _only_group(norm: Norm, template: Layout) -> Axis | None:
    """With one group, nothing but the scale tells which axis holds the channels."""
    reduced = list(filter(norm.is_reduced, template))
    varying = norm.affine_factors()
    scaled = [axis for axis in reduced if varying.intersection(axis)]
    is_group = len(reduced) > 1 and len(scaled) == 1 and not norm.is_reduced(template[0])
    return scaled[0] if is_group else None
