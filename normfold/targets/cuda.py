"""onnxruntime's CUDA provider alone, with onnxruntime's own ops.

Their limits are from onnxruntime's source, and `tools/cuda/limits.py` has tried them on a GPU.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

from normfold.ops.record import CHANNELS_LAST_DOMAIN, CHANNELS_LAST_POOLS, EVERY_INPUT
from normfold.ops.record import ONNXRUNTIME_DOMAIN as DOMAIN
from normfold.targets.costs import NO_KERNEL
from normfold.targets.device import Device, name_of
from normfold.targets.onnxruntime import EMPTY_ROWS, ONNXRUNTIME, own_ops
from normfold.targets.rules import GROUP_NORM, UNKNOWN, Call, Rule, is_half
from normfold.targets.target import Family, Target, version_of
from normfold.targets.timings import Timings

TABLE = Path(__file__).with_name("cuda_costs.json")
_TIMINGS = Timings(TABLE, usual_batch=8)
_SKIP_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
_GROUP_NORMS = ("GroupNorm", "SkipGroupNorm")
_OWN_OPS = frozenset(
    {*_SKIP_NORMS, *_GROUP_NORMS, "BiasGelu", "BiasSplitGelu", "NhwcConv", "BiasDropout"}
)
# Before 1.24 a model with one of these does not load at some opsets.
_POOLS = frozenset(name_of(CHANNELS_LAST_DOMAIN, pool) for pool in CHANNELS_LAST_POOLS)
_HEAD_STEP, _LARGEST_HEAD = 8, 256  # Other heads get the same kernels as the primitives.
_MOST_TO_A_GROUP = 512  # Channels. One block of threads takes a whole group, two to a thread.
MOST_SAMPLES = 65535  # Of a GroupNorm, which has them along the third axis of its grid.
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


def _has_too_many_samples(call: Call) -> bool:
    shape = (call.inputs[0] or UNKNOWN).shape or (None,)
    return (shape[0] or 0) > MOST_SAMPLES


def _has_other_width(call: Call, widths: tuple[int, ...]) -> bool:
    return _width(call) not in (None, *widths)


def _has_ragged_bias(call: Call) -> bool:
    """A call cannot show that two open lengths are equal, so the pass that asks says so.

    The memory-efficient kernel reads a bias in runs of 8 keys, and is chosen if the number of
    queries is a multiple of 8, whatever that of the keys.
    """
    return bool(call.attributes.get("has_ragged_bias"))


def _has_odd_heads(call: Call) -> bool:
    sizes = call.attributes.get("head_sizes", ())
    return any(size % _HEAD_STEP or size > _LARGEST_HEAD for size in sizes)


_own = partial(Rule, domain=DOMAIN)
_GROUPS = "takes only an even number of channels to a group, up to 512"
_SAMPLES = f"takes at most {MOST_SAMPLES:,} samples to a GroupNorm"
_WIDTHS = "has BiasSplitGelu only for some widths"
_RULES = (
    *(_own(op, _GROUPS, _has_odd_groups) for op in _GROUP_NORMS),
    *(_own(op, _SAMPLES, _has_too_many_samples) for op in _GROUP_NORMS),
    _own("BiasSplitGelu", _WIDTHS, partial(_has_other_width, widths=_SPLIT_WIDTHS)),
)
_HEADS = f"has fast kernels only for heads of a multiple of {_HEAD_STEP}, up to {_LARGEST_HEAD}"
_RISKS = (
    _own("MultiHeadAttention", _HEADS, _has_odd_heads),
    _own("MultiHeadAttention", "may read its bias from misaligned addresses", _has_ragged_bias),
    Rule("Attention", _HEADS, _has_odd_heads),
    EMPTY_ROWS,
)
_UNTIMED = Rule("Attention", "has had its Attention run only from 1.32 on")
# Both were mended between 1.26 and 1.30.
_OLD_RULES = (
    *(_own(op, f"adds the squares of a {op} in float16", is_half) for op in _SKIP_NORMS),
    _own("BiasSplitGelu", _WIDTHS, partial(_has_other_width, widths=_OLD_SPLIT_WIDTHS)),
)

KERNELS = Path(__file__).with_name("cuda_kernels.json")
_ALL_BUT_FIRST = EVERY_INPUT[1:]
_HOST_INPUTS = {
    **dict.fromkeys(("Range", "ConstantOfShape"), EVERY_INPUT),
    **dict.fromkeys(("Expand", "Tile", "Slice", "Split", "Pad", "Trilu"), _ALL_BUT_FIRST),
    **dict.fromkeys(("Resize", "Upsample", "TopK", "CumSum", "Dropout"), _ALL_BUT_FIRST),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (4,)),
    **dict.fromkeys(("OneHot", "SequenceAt", "SequenceErase"), (1,)),
    "SequenceInsert": (2,),
    "NonMaxSuppression": (2, 3, 4),
    f"{DOMAIN} BiasDropout": (3, 4),
    f"{DOMAIN} Attention": (6,),
    f"{DOMAIN} GroupQueryAttention": (6,),
    f"{DOMAIN} MultiHeadAttention": (8,),
}
_SIZING_OPS = ("NonZero", "Compress", "NonMaxSuppression")
_GATES = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}


def _is_unusual_cell(call: Call) -> bool:
    given = call.attributes
    gates = [name.lower() for name in given.get("activations", ())]
    return bool(
        gates != (2 * _GATES[call.op_type])[: len(gates)]
        or given.keys() & {"activation_alpha", "activation_beta", "clip"}
        or given.get("input_forget")
        or (call.op_type == "GRU" and not given.get("linear_before_reset"))
        or any(call.inputs[7:])  # Peepholes.
    )


def _may_pad_unevenly(call: Call) -> bool:
    pads = list(call.attributes.get("pads", ()))
    half = len(pads) // 2
    return pads[:half] != pads[half:] or "SAME" in call.attributes.get("auto_pad", "")


_DECLINED = (
    *(Rule(op, "cuDNN has no such cell", _is_unusual_cell) for op in _GATES),
    Rule("ConvTranspose", "cuDNN pads both ends alike", _may_pad_unevenly),
)


def _device(release: Target) -> Device:
    lost = {k.op_type: k.since for k in release.lost_kernels if k.kind == "CUDA"}
    return Device(KERNELS, lost, _DECLINED, _HOST_INPUTS, _SIZING_OPS)


def _on_cuda(version: str, release: Target) -> Target:
    return replace(
        release,
        own_ops=own_ops(version).union(_OWN_OPS, _POOLS if version_of(version) >= (1, 24) else ()),
        risks=(*release.risks, *_RISKS, *([_UNTIMED] if version_of(version) < (1, 32) else ())),
        rules=(*release.rules, *_RULES, *(_OLD_RULES if version_of(version) < (1, 30) else ())),
        # The CPU's own kernels are still needed, for the checks.
        lost_kernels=frozenset(k for k in release.lost_kernels if k.kind != "blocked CPU"),
        device=_device(release),
        costs={GROUP_NORM: NO_KERNEL},
        timings=_TIMINGS,
    )


CUDA = Family(
    "onnxruntime on CUDA",
    "Inference in 1.32, on an H100. Of older releases the registries and the source were read",
    {version: _on_cuda(version, release) for version, release in ONNXRUNTIME.releases.items()},
    engine="onnxruntime",
)
