"""Ops written in standard primitives. Half precision is widened for statistics, as the ops do."""

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from normfold.ops.builder import Builder

TO_FIRST, TO_LAST = [0, 3, 1, 2], [0, 2, 3, 1]  # Where the channels of an image go.
# The attributes of a Conv or a pool.
_WINDOW = (
    *("auto_pad", "dilations", "kernel_shape", "pads", "strides"),
    *("group", "ceil_mode", "count_include_pad"),
)


def layer_norm(g: Builder, *, centred: bool) -> list[Any]:
    axis = g.attribute("axis", -1)
    axes = range(axis if axis < 0 else axis - g.rank(), 0)
    y, mean, deviation = _standardized(g, g.input(0), axes, centred)
    statistics = [*([mean] if centred else []), g.make("Reciprocal", deviation)]
    stash = ir.DataType(g.attribute("stash_type", 1))
    return [
        _affine(g, y, g.input(1), g.input(2)),
        *(_cast(g, item, _wide(g), stash) for item in statistics),
    ]


def skip_layer_norm(g: Builder, *, centred: bool) -> list[Any]:
    shift, bias = (g.input(3), g.input(4)) if centred else (None, g.input(3))
    total = _plus(g, g.make("Add", g.input(0), g.input(1)), bias)
    y, _, _ = _standardized(g, total, [-1], centred)
    return [_affine(g, y, g.input(2), shift), None, None, total]


def group_normalization(g: Builder) -> list[Any]:
    y = _in_groups(g, g.input(0), g.attribute("num_groups"), g.rank(), is_per_group=g.opset < 21)
    return [_cast(g, y, _wide(g), g.dtype())]


def instance_normalization(g: Builder) -> list[Any]:
    y, _, _ = _standardized(g, g.input(0), range(2, g.rank()), True)
    sizes = _ints(g, [-1, *[1] * (g.rank() - 2)])
    return [_affine(g, y, *(g.make("Reshape", g.input(index), sizes) for index in (1, 2)))]


def group_norm(g: Builder) -> list[Any]:
    return [_activated_group_norm(g, g.input(0))]


def skip_group_norm(g: Builder) -> list[Any]:
    skip = g.input(3)
    if g.rank(3) == 2:
        skip = g.make("Reshape", skip, _ints(g, [0, 1, 1, -1]))
    total = _plus(g, g.make("Add", g.input(0), skip), g.input(4))
    return [_activated_group_norm(g, total), total]


def nhwc_conv(g: Builder) -> list[Any]:
    """Its weight has the channels last too."""
    weight = g.make("Transpose", g.input(1), perm=TO_FIRST)
    bias = [] if g.input(2) is None else [g.input(2)]
    return with_channels_first(g, weight, *bias, op_type="Conv")


def with_channels_first(g: Builder, *others: Any, op_type: str) -> list[Any]:
    """The standard op between Transposes. It gives no indices."""
    given = {name: value for name in _WINDOW if (value := g.attribute(name)) is not None}
    y = g.make(op_type, g.make("Transpose", g.input(0), perm=TO_FIRST), *others, **given)
    return [g.make("Transpose", y, perm=TO_LAST), None]


def bias_add(g: Builder) -> list[Any]:
    return [g.make("Add", g.make("Add", g.input(0), g.input(1)), g.input(2))]


def bias_dropout(g: Builder) -> list[Any]:
    """Only without the inputs for training, and so without a mask."""
    total = _plus(g, g.make("Add", g.input(0), g.input(1)), g.input(2))
    return [total if g.input(4) is None else None, None]


def bias_split_gelu(g: Builder) -> list[Any]:
    """The first half of the last axis, times the Gelu of the second."""
    halves = g.make("Reshape", g.make("Add", g.input(0), g.input(1)), _ints(g, [0, 0, 2, -1]))
    value, gate = (g.make("Gather", halves, _ints(g, index), axis=2) for index in (0, 1))
    return [g.make("Mul", value, _gelu(g, gate, "none"))]


def gelu(g: Builder) -> list[Any]:
    return [_gelu(g, g.input(0), g.attribute("approximate", "none"))]


def mish(g: Builder) -> list[Any]:
    return [g.make("Mul", g.input(0), g.make("Tanh", g.make("Softplus", g.input(0))))]


def swish(g: Builder) -> list[Any]:
    x, alpha = g.input(0), g.attribute("alpha", 1.0)
    scaled = x if alpha == 1 else g.make("Mul", x, g.constant(alpha, g.dtype()))
    return [g.make("Mul", x, g.make("Sigmoid", scaled))]


def _gelu(g: Builder, x: Any, approximation: str) -> Any:
    """As torch exports it below opset 20, which runtimes fuse."""

    def apply(op_type: str, value: Any, number: float) -> Any:
        return g.make(op_type, value, g.constant(number, g.dtype()))

    if approximation == "tanh":
        cubic = g.make("Add", x, apply("Mul", apply("Pow", x, 3), 0.044715))
        curve = g.make("Tanh", apply("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        curve = g.make("Erf", apply("Div", x, math.sqrt(2)))
    return apply("Mul", g.make("Mul", x, apply("Add", curve, 1)), 0.5)


def _activated_group_norm(g: Builder, x: Any) -> Any:
    is_last = g.attribute("channels_last", 1)
    first = g.make("Transpose", x, perm=TO_FIRST) if is_last else x
    y = _in_groups(g, first, g.attribute("groups"), 4, is_per_group=False)
    y = _cast(g, g.make("Transpose", y, perm=TO_LAST) if is_last else y, _wide(g), g.dtype())
    return g.make("Mul", y, g.make("Sigmoid", y)) if g.attribute("activation") else y


def _in_groups(g: Builder, x: Any, groups: int, rank: int, *, is_per_group: bool) -> Any:
    """With the channels first. Scale and bias are for each channel, or else for each group."""
    y, _, _ = _standardized(g, g.make("Reshape", x, _ints(g, [0, groups, -1])), [-1], True)
    sizes = _ints(g, [-1, *[1] * (1 if is_per_group else rank - 2)])
    gain, shift = (
        g.make("Reshape", _cast(g, g.input(index), g.dtype(index), _wide(g)), sizes)
        for index in (1, 2)
    )
    if is_per_group:
        return g.make("Reshape", g.make("Add", g.make("Mul", y, gain), shift), g.make("Shape", x))
    return g.make("Add", g.make("Mul", g.make("Reshape", y, g.make("Shape", x)), gain), shift)


def _standardized(g: Builder, x: Any, axes: Sequence[int], centred: bool) -> tuple[Any, Any, Any]:
    """The result, the mean and the deviation, in the spelling that runtimes fuse."""
    x = _cast(g, x, g.dtype(), _wide(g))
    mean = g.mean(x, axes) if centred else None
    x = g.make("Sub", x, mean) if centred else x
    moment = g.mean(g.make("Pow", x, g.constant(2, _wide(g))), axes)
    deviation = g.make("Sqrt", g.make("Add", moment, g.constant(g.epsilon, _wide(g))))
    return g.make("Div", x, deviation), mean, deviation


def _affine(g: Builder, y: Any, gain: Any, shift: Any) -> Any:
    return _plus(g, g.make("Mul", _cast(g, y, _wide(g), g.result_type()), gain), shift)


def _wide(g: Builder) -> ir.DataType:
    return ir.DataType.DOUBLE if g.dtype() == ir.DataType.DOUBLE else ir.DataType.FLOAT


def _cast(g: Builder, x: Any, source: ir.DataType, target: ir.DataType) -> Any:
    return x if source == target else g.make("Cast", x, to=int(target))


def _plus(g: Builder, x: Any, other: Any) -> Any:
    return x if other is None else g.make("Add", x, other)


def _ints(g: Builder, values: int | Sequence[int]) -> Any:
    return g.constant(values, ir.DataType.INT64)
