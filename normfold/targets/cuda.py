"""onnxruntime's CUDA provider alone, with onnxruntime's own ops.

Their limits are from onnxruntime's source, and `tools/cuda/limits.py` has tried them on a GPU.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

from normfold.ops.onnxruntime import DOMAIN
from normfold.targets.costs import NO_KERNEL
from normfold.targets.onnxruntime import ONNXRUNTIME
from normfold.targets.rules import GROUP_NORM, UNKNOWN, Call, Rule
from normfold.targets.target import Family, Target, version_of
from normfold.targets.timings import Timings

TABLE = Path(__file__).with_name("cuda_costs.json")
_TIMINGS = Timings(TABLE)
_SKIP_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
_GROUP_NORMS = ("GroupNorm", "SkipGroupNorm")
_GELUS = ("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "BiasSplitGelu")
_OWN_OPS = frozenset({*_SKIP_NORMS, *_GROUP_NORMS, *_GELUS, "NhwcConv", "BiasDropout"})
# Before 1.20 the bias of a MultiHeadAttention cannot be broadcast over the heads.
_ATTENTION_OPS = frozenset({"MultiHeadAttention", "RotaryEmbedding"})
_MOST_TO_A_GROUP = 512  # Channels. One block of threads takes a whole group, two to a thread.
_SPLIT_WIDTHS = (2560, 5120, 6144, 10240, 12288)  # The kernel is compiled for these alone.
_OLD_SPLIT_WIDTHS = (2560, 5120, 10240)  # Those of Stable Diffusion 1.


def _width(call: Call) -> int | None:
    shape = (call.inputs[0] or UNKNOWN).shape
    return shape[-1] if shape else None


def _has_odd_groups(call: Call) -> bool:
    if (channels := _width(call)) is None:
        return False
    size = channels // call.attributes["groups"]
    return bool(size % 2 or size > _MOST_TO_A_GROUP)


def _has_other_width(call: Call, widths: tuple[int, ...]) -> bool:
    return _width(call) not in (None, *widths)


def _is_half(call: Call) -> bool:
    return (call.inputs[0] or UNKNOWN).dtype == "float16"


_own = partial(Rule, domain=DOMAIN)
_GROUPS = "takes only an even number of channels to a group, up to 512"
_WIDTHS = "has BiasSplitGelu only for some widths"
_RULES = (
    *(_own(op, _GROUPS, _has_odd_groups) for op in _GROUP_NORMS),
    _own("BiasSplitGelu", _WIDTHS, partial(_has_other_width, widths=_SPLIT_WIDTHS)),
)
# Both were mended between 1.26 and 1.30.
_OLD_RULES = (
    *(_own(op, f"adds the squares of a {op} in float16", _is_half) for op in _SKIP_NORMS),
    _own("BiasSplitGelu", _WIDTHS, partial(_has_other_width, widths=_OLD_SPLIT_WIDTHS)),
)


def _on_cuda(version: str, release: Target) -> Target:
    return replace(
        release,
        own_ops=_OWN_OPS | _ATTENTION_OPS if version_of(version) >= (1, 20) else _OWN_OPS,
        rules=(*release.rules, *_RULES, *(_OLD_RULES if version_of(version) < (1, 30) else ())),
        # The CPU's own kernels are still needed, for the checks.
        lost_kernels=frozenset(k for k in release.lost_kernels if k.kind != "blocked CPU"),
        costs={GROUP_NORM: NO_KERNEL},
        timings=_TIMINGS,
    )


CUDA = Family(
    "onnxruntime on CUDA",
    "1.32 was run on an H100; the source of the others was read",
    {version: _on_cuda(version, release) for version, release in ONNXRUNTIME.releases.items()},
    was_run=True,
    engine="onnxruntime",
)
