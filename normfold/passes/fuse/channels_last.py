"""A GroupNorm that the model spells with its channels last, behind a narrow Conv.

OpenVINO keeps the channels last too, and its own copy into the layout of a fused op is slow.
"""

from normfold.analysis import layout as layouts
from normfold.analysis.layout import Layout
from normfold.analysis.norms.find import Norm
from normfold.graph import nodes

_FEW_CHANNELS = 64  # Up to here the copy cost OpenVINO up to 13% of a block, and beyond it 1%.


def split_layout(norm: Norm) -> Layout | None:
    """[batch, positions…, groups, channels of a group], if the norm is of this kind."""
    first = norm.views[0]
    if nodes.op(first.value.producer()) != "Conv":
        return None
    for view in norm.views:
        *outer, channels = view.layout
        count = layouts.size(channels)
        is_narrow = isinstance(count, int) and count <= _FEW_CHANNELS
        if is_narrow and norm.is_mixed(channels) and channels != first.layout[-1]:
            return (*outer, *((factor,) for factor in channels))
    return None
