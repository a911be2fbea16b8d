"""Look-alikes, which may be rewritten only if they keep their meaning."""

import numpy as np

from tests.cases.builder import (
    BN,
    F16,
    LN,
    RMS,
    centre,
    instance_norm_groups,
    ints,
    rms_scale,
    standardize,
)
from tests.cases.registry import Expect, register, trap


@trap(BN)
def trap_conv_output_reused(g):
    """The Conv output also feeds a residual Add."""
    y = g.conv(g.input("N", 3, "H", "W"), 3, 4)
    return g.Add(g.bn(y, 4), y)


@trap(BN)
def trap_conv_output_is_graph_output(g):
    """The Conv output is also a graph output."""
    y = g.conv(g.input("N", 3, "H", "W"), 3, 4)
    return g.bn(y, 4), y


@trap("Conv", "Sigmoid", "Identity")
def trap_output_names(g):
    """Foldable, but the outputs' names and order must survive, including an alias."""
    y = g.bn(g.conv(g.input("N", 3, "H", "W"), 3, 4), 4, out="features:0")
    return g.Sigmoid(y, out="scores"), y, g.Identity(y, out="alias")


@register("trap", Expect(together={("Add", BN): 2}))
def trap_bn_before_padded_conv(g):
    """Padding zeros do not get BN's shift, whether from `pads` or from `auto_pad`."""
    x = g.input("N", 3, "H", "W")
    explicit = g.conv(g.bn(x, 3), 3, 4, pads=[0, 0, 1, 1])
    return explicit, g.conv(g.bn(x, 3), 3, 4, auto_pad="SAME_UPPER")


@register("trap", Expect(together={("Add", BN): 1}))
def trap_bn_before_convtranspose(g):
    """Even without padding, BN's shift reaches the output pixels unevenly."""
    return g.ConvTranspose(g.bn(g.input("N", 3, "H", "W"), 3), g.weight(3, 3, 3, 3), strides=[2, 2])


@trap(BN)
def trap_matmul_rank3_bn(g):
    """BN scales axis 1, MatMul produces axis 2, and the two have the same size."""
    return g.bn(g.MatMul(g.input("N", 4, 5), g.weight(5, 4)), 4)


@trap("Mul", "Add")
def trap_affine_on_width(g):
    """Rank-1 Mul and Add constants broadcast over the width, which equals the channel count."""
    return g.affine(g.conv(g.input("N", 3, 6, 6), 3, 4), 4)


@trap(BN, opset=8)
def trap_bn_not_spatial(g):
    """spatial=0 keeps statistics per pixel, not per channel."""
    y = g.conv(g.input("N", 3, 5, 5), 3, 4)
    return g.BatchNormalization(y, *g.stats(4, 3, 3), spatial=0)


@trap(BN)
def trap_overridable_initializer(g):
    """From IR version 4, an initializer that is also an input is only a default."""
    y = g.conv(g.input("N", 3, "H", "W"), 3, 4)
    scale, bias, mean, variance = g.stats(4)
    mean = g.input(4, name=g.const(mean))
    del g.feeds[1][mean]
    return g.BatchNormalization(y, scale, bias, mean, variance)


@trap(BN, dtype=F16)
def trap_fp16_fold_overflow(g):
    """Activations fit float16, but the folded weights would exceed 65504."""
    x = g.input("N", 3, "H", "W")
    g.feeds[0][x] *= 0.002
    scale, bias, mean, variance = g.stats(4)
    y = g.Conv(x, g.gain(4, 3, 1, 1) * 200)
    return g.BatchNormalization(y, scale * 20, bias, mean, variance * 1e-3)


@register("trap", Expect(absent=(BN,)))
def trap_zero_variance_zero_scale(g):
    """One channel has zero variance and another zero scale."""
    scale, bias, mean, variance = g.stats(4)
    variance[0] = scale[1] = 0
    y = g.conv(g.input("N", 3, "H", "W"), 3, 4)
    return g.BatchNormalization(y, scale, bias, mean, variance)


@register("trap", Expect(present={"DequantizeLinear": 1}))
def trap_qdq_weight(g):
    """The weight is int8 behind DequantizeLinear and must stay quantized."""
    quantized = g.rng.integers(-127, 128, (4, 3, 3, 3)).astype(np.int8)
    weight = g.DequantizeLinear(quantized, abs(g.gain(4)) / 100, np.zeros(4, np.int8), axis=0)
    return g.bn(g.Conv(g.input("N", 3, "H", "W"), weight), 4)


@trap(BN)
def trap_train_bn_without_statistics(g):
    """An untracked BN: training_mode=1 with placeholder 0/1 statistics has no eval form."""
    y = g.conv(g.input("N", 3, "H", "W"), 3, 4)
    parameters = g.gain(4), g.weight(4), np.zeros(4), np.ones(4)
    return g.BatchNormalization(y, *parameters, training_mode=1, out=3)[0]


@trap("InstanceNormalization")
def trap_train_bn_as_instancenorm(g):
    """InstanceNorm exported as a training-mode BN over a (1, N * C, H, W) view."""
    x = g.Reshape(g.input(2, 3, 4, 5), ints(1, 6, 4, 5))
    parameters = np.tile(g.gain(3), 2), np.tile(g.weight(3), 2), np.zeros(6), np.ones(6)
    y = g.BatchNormalization(x, *parameters, training_mode=1, out=3)[0]
    return g.Reshape(y, ints(2, 3, 4, 5))


# Opset 23 offers every fused op. Square inputs let a wrong axis pass shape checks.


@trap("Sqrt", opset=23)
def trap_epsilon_outside_sqrt(g):
    """Divides by deviation + eps."""
    d = centre(g, g.input("N", "T", 8))
    return g.affine(g.Div(d, g.Add(g.Sqrt(g.mean(g.Pow(d, 2.0))), 1e-3)), 8)


@trap(LN, opset=23)
def trap_unbiased_variance(g):
    """The sum of squares is divided by N - 1."""
    d = centre(g, g.input("N", "T", 8))
    variance = g.Div(g.ReduceSum(g.Pow(d, 2.0), ints(-1)), 7.0)
    return g.affine(g.Div(d, g.Sqrt(g.Add(variance, 1e-5))), 8)


@trap("Sqrt", "Sqrt", opset=23)
def trap_exponent_not_two(g):
    """LayerNorm and RMSNorm look-alikes that take a fourth power."""
    x = g.input("N", "T", 8)
    centred = g.affine(rms_scale(g, centre(g, x), exponent=4.0), 8)
    return centred, g.Mul(rms_scale(g, x, exponent=4.0), g.gain(8))


@trap("Sub", RMS, opset=23)
def trap_different_axes(g):
    """The mean is over axis 1, the variance over axis 2."""
    return g.affine(rms_scale(g, centre(g, g.input("N", 6, 6), (1,)), (2,)), 6)


@trap(RMS, *["Transpose"] * 4, opset=23)
def trap_non_trailing_axis(g):
    """Statistics over axis 1 alone; a fused op with axis=1 would cover axes 1 and 2."""
    x = g.input("N", 6, 6)
    return g.affine(standardize(g, x, (1,)), 6), g.Mul(rms_scale(g, x, (1,)), g.gain(6))


@trap(LN, opset=23)
def trap_axes_omitted(g):
    """ReduceMean without axes reduces everything, batch included."""
    return g.affine(standardize(g, g.input("N", "T", 8), None), 8)


@trap("Sqrt", "Sqrt", opset=23)
def trap_keepdims_zero(g):
    """With keepdims=0 on a square input, row statistics are applied to columns."""
    x = g.input(6, 6)
    centred = g.affine(standardize(g, x, keepdims=0), 6)
    return centred, g.Mul(rms_scale(g, x, keepdims=0), g.gain(6))


@trap(RMS, "Mul", opset=23)
def trap_scale_on_other_axis(g):
    """The scale has the right number of values but runs along axis 1."""
    x = g.input("N", 6, 6)
    return g.affine(standardize(g, x), 6, 1), g.Mul(rms_scale(g, x), g.gain(6, 1))


@trap(LN, RMS, "Mul", opset=23)
def trap_scale_raises_rank(g):
    """The scale has more dimensions than the input, so the output does too."""
    x = g.input("N", 8)
    return g.affine(standardize(g, x), 1, 1, 8), g.Mul(rms_scale(g, x), g.gain(2, 1, 8))


@trap(LN, opset=23)
def trap_sub_reversed(g):
    """mean - x flips the sign of the result."""
    x = g.input("N", "T", 8)
    return g.affine(rms_scale(g, g.Sub(g.mean(x), x)), 8)


@trap(LN, "Pow", opset=23)
def trap_statistics_reused(g):
    """The mean is read by another node and the variance is a graph output."""
    x = g.input("N", "T", 8)
    mean = g.mean(x)
    d = g.Sub(x, mean)
    variance = g.mean(g.Pow(d, 2.0))
    y = g.affine(g.Div(d, g.Sqrt(g.Add(variance, 1e-5))), 8)
    return g.Add(y, mean), variance


@register("trap", Expect(absent=("Mul", "Add")), opset=23)
def trap_gn_inner_affine(g):
    """The inner InstanceNormalization has its own per-group scale and bias."""
    x = g.input("N", 6, "H", "W")
    y = instance_norm_groups(g, x, g.gain(2), g.weight(2))
    return g.affine(g.Reshape(y, g.Shape(x)), 6, 1, 1)
