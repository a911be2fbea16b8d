"""What its author would call a norm. Rewrites do not depend on that; reports do."""

from normfold.analysis import layout as layouts
from normfold.analysis.norms.find import Norm
from normfold.records import Site


def describe(site: Site, norm: Norm, written_as: str = "") -> None:
    """Fill in a site. The op that it is `written_as` decides where two names would fit."""
    site.kind, layout = _kind(norm, written_as)
    first = 0 if norm.rank_is_known else -len(layout)
    site.axes = [first + i for i, axis in enumerate(layout) if norm.reduced.intersection(axis)]
    mixed = next(filter(norm.is_mixed, layout), ())
    groups = layouts.size(factor for factor in mixed if factor not in norm.reduced)
    site.groups = groups if site.kind == "GroupNorm" and isinstance(groups, int) else None
    site.mode = "train" if site.kind == "BatchNorm" else "eval"
    site.epsilon, site.overflow_risk = norm.epsilon, norm.squares_in_float16


def _kind(norm: Norm, written_as: str) -> tuple[str, layouts.Layout]:
    """The name, and the layout in which it makes sense."""
    nearest, varying = norm.views[-1].layout, norm.affine_factors()
    if not norm.centred:
        return "RMSNorm", nearest
    if norm.batch_channel_axis(nearest) is not None:
        return "BatchNorm", nearest
    seen = [view.layout for view in norm.views] + [head.layout for head in norm.heads]
    for layout in seen:
        channels = [axis for axis in layout[1:] if norm.is_mixed(axis)]
        if channels and (not varying or varying.issuperset(channels[0])):
            return "GroupNorm", layout
    varies_in_part = bool(varying & norm.reduced) and not varying >= norm.reduced
    for layout in seen:
        if varies_in_part and sum(map(norm.is_reduced, layout)) > 1:
            return "GroupNorm", layout  # With one group.
    several = sum(map(norm.is_reduced, nearest)) > 1
    is_per_instance = bool(varying) and varying.isdisjoint(norm.reduced) and several
    as_instance = written_as == "InstanceNormalization"
    return "InstanceNorm" if is_per_instance or as_instance else "LayerNorm", nearest
