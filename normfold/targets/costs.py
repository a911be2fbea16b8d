"""What ops cost, in passes over their result: enough to tell better from worse."""

import math
from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import TypeAlias

from normfold.targets.rules import Sizes

Cost: TypeAlias = float | Callable[[str, Sizes], float]
"""A number, or a function of the type and the shape of the first input, such as a measured table.

The type is empty where it is unknown, and so is the shape.
"""

VIEW = 0.01  # A Reshape moves no data, but a graph is better without it.
NO_KERNEL = 10  # More than any fusion saves, so an op that costs this much is never written.
_PRODUCTS_PER_PASS = 8  # Those that take as long as reading and writing one element.


class Pattern(StrEnum):
    """Several nodes that are priced as a whole, in the place of an op type."""

    NORM_IN_PRIMITIVES = "a norm in primitives"  # The shape is [sets, elements of a set].
    TRANSPOSED_NORM = "a fused norm between Transposes"  # Likewise.
    CHANNELS_LAST_GROUP_NORM = "a fused GroupNorm of few channels, which the model has last"
    TRANSPOSED_SPLIT = "two Transposes around a Reshape that only splits an axis"
    CLIPPED_AFFINE = "Add, Clip and Mul, as a hard sigmoid or swish"
    GATED_INPUT = "HardSigmoid and Mul, as a hard swish"
    HIDDEN_PARAMETER = "a layer's parameter behind a CastLike"
    LAYER = "a Conv or a dense layer"  # The shape is [groups, inputs of a group, taps…].
    POOL = "an AveragePool"  # The shape is that of its window.


# Fitted to single layers in onnxruntime on a CPU, in products of a large dense Conv.
_WIDE = 8  # Input channels per group, from which its dense kernels are used.
_PER_TAP = 8  # What a dense kernel takes for each tap, besides the products.
_DEPTHWISE_2D, _NARROW, _NARROW_3D = 2, 10, 32  # What one product costs in the other kernels.


def _layer_on_a_cpu(dtype: str, shape: Sizes) -> float:
    groups, inputs, *taps = (size or 1 for size in shape)
    if groups == 1 or inputs >= _WIDE:
        per_tap = inputs + _PER_TAP
    elif inputs == 1 and len(taps) == 2:
        per_tap = _DEPTHWISE_2D
    else:
        per_tap = inputs * (_NARROW_3D if len(taps) > 2 else _NARROW)
    return 1 + math.prod(taps) * per_tap / _PRODUCTS_PER_PASS


# For what a target does not price itself. All that is not named here takes one pass.
USUAL: Mapping[str, Cost] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"), VIEW),
    **dict.fromkeys(("Shape", "DequantizeLinear", "Gather", "Expand"), 0),  # Mostly on constants.
    "BatchNormalization": 2,  # As its Mul and its Add.
    Pattern.NORM_IN_PRIMITIVES: 9,
    Pattern.TRANSPOSED_NORM: 3,
    Pattern.TRANSPOSED_SPLIT: 2,
    Pattern.HIDDEN_PARAMETER: 0,
    Pattern.LAYER: _layer_on_a_cpu,
    Pattern.POOL: lambda dtype, taps: 1 + math.prod(filter(None, taps)) / _PRODUCTS_PER_PASS,
}
