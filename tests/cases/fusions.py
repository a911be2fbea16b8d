"""Decomposed norms that must be fused."""

import numpy as np
from onnx import TensorProto

from tests.cases.builder import (
    F16,
    F32,
    GN,
    IN,
    LN,
    RMS,
    centre,
    instance_norm_groups,
    ints,
    rms_scale,
    standardize,
)
from tests.cases.registry import Expect, fuse, register

AFFINE = ("Mul", "Add")


@fuse(LN, absent=AFFINE)
def ln_pow_div(g):
    """The usual spelling: Pow, Sqrt, Div, with a non-default epsilon."""
    return g.affine(standardize(g, g.input("N", "T", 8), eps=1e-4), 8)


@fuse(LN, absent=AFFINE)
def ln_mul_reciprocal(g):
    """Square by Mul, divide by Reciprocal; a scale but no bias."""
    d = centre(g, g.input("N", "T", 8))
    inverse = g.Reciprocal(g.Sqrt(g.Add(g.mean(g.Mul(d, d)), 1e-6)))
    return g.Mul(g.Mul(d, inverse), g.gain(8))


@fuse(LN, absent=AFFINE)
def ln_reducesum(g):
    """Means spelled ReduceSum / N and ReduceSum * (1 / N)."""
    x = g.input("N", "T", 8)
    d = g.Sub(x, g.Div(g.ReduceSum(x, ints(-1)), 8.0))
    variance = g.Mul(g.ReduceSum(g.Mul(d, d), ints(-1)), 1 / 8)
    return g.affine(g.Div(d, g.Sqrt(g.Add(variance, 1e-5))), 8)


@fuse(LN, absent=AFFINE)
def ln_commuted(g):
    """Every Add and Mul has its constant first; one ReduceMean leaves keepdims at its default."""
    d = centre(g, g.input("N", "T", 8), keepdims=None)
    y = g.Div(d, g.Sqrt(g.Add(1e-3, g.mean(g.Pow(d, 2.0)))))
    return g.Add(g.weight(8), g.Mul(g.gain(8), y))


@fuse(LN, absent=AFFINE)
def ln_mean_of_squares(g):
    """Variance as E[x^2] - E[x]^2."""
    x = g.input("N", "T", 8)
    mean = g.mean(x)
    variance = g.Sub(g.mean(g.Mul(x, x)), g.Mul(mean, mean))
    return g.affine(g.Div(g.Sub(x, mean), g.Sqrt(g.Add(variance, 1e-5))), 8)


@fuse(LN, absent=AFFINE)
def ln_scale_distributed(g):
    """x * k + (bias - mean * k), where k = scale / deviation."""
    x = g.input("N", "T", 8)
    mean = g.mean(x)
    d = g.Sub(x, mean)
    k = g.Mul(g.Reciprocal(g.Sqrt(g.Add(g.mean(g.Mul(d, d)), 1e-3))), g.gain(8))
    return g.Add(g.Mul(x, k), g.Sub(g.weight(8), g.Mul(mean, k)))


@fuse(LN, absent=AFFINE, opset=18)
def ln_positive_axes_input(g):
    """Opset 18 passes axes as an input; the last axis is given as 2."""
    return g.affine(standardize(g, g.input("N", "T", 8), (2,)), 8)


@fuse(LN, absent=AFFINE)
def ln_no_affine(g):
    """No scale or bias, so a scale of ones must be supplied."""
    return standardize(g, g.input("N", "T", 8))


@fuse(LN)
def ln_scalar_affine(g):
    """One scale and one bias value; not every runtime lets the fused op broadcast them."""
    return g.affine(standardize(g, g.input("N", "T", 8)), 1)


@fuse(LN, absent=AFFINE)
def ln_in_if(g):
    """The whole pattern lives in an If branch, with outer-scope input and constants."""
    x = g.input("N", "T", 8)
    a, b = g.branch(lambda: g.affine(standardize(g, x), 8)), g.branch(lambda: g.Neg(x))
    return g.If(g.input(name="flag", values=[True, False]), then_branch=a, else_branch=b)


@fuse(LN, dtype=F16)
def ln_cast_wrapped(g):
    """float16 in and out, float32 statistics, and inputs whose squares overflow float16."""
    x = g.input("N", "T", 8)
    g.feeds[0][x] *= 400
    g.dtype = F32
    y = standardize(g, g.Cast(x, to=TensorProto.FLOAT))
    g.dtype = F16
    return g.affine(g.Cast(y, to=TensorProto.FLOAT16), 8)


@fuse(LN)
def ln_channels_first(g):
    """Normalizes axis 1 of NCHW; needs a Transpose on each side of the fused op."""
    return g.affine(standardize(g, g.input("N", 4, "H", "W"), (1,), eps=1e-6), 4, 1, 1)


@register("fuse", Expect(("ReduceMean", "Pow", "Sqrt", "Div", "Sub")))
def ln_shared_statistics(g):
    """Two affine heads on one normalized tensor; one or two fused ops are both fine."""
    y = standardize(g, g.input("N", "T", 8))
    return g.affine(y, 8), g.affine(y, 8)


@fuse(LN, opset=11)
def ln_opset11(g):
    """Needs an opset upgrade, under which the Softmax and Unsqueeze after it change form."""
    y = g.affine(standardize(g, g.input("N", "T", 8)), 8)
    return g.Unsqueeze(g.Softmax(y, axis=1), axes=[0])


@fuse(RMS, absent=AFFINE, opset=23)
def rms_pow_div(g):
    """The usual RMSNorm spelling."""
    return g.Mul(rms_scale(g, g.input("N", "T", 8), eps=1e-6), g.gain(8))


@fuse(RMS, dtype=F16, opset=23)
def rms_cast_wrapped(g):
    """float32 statistics via Div(1, Sqrt), cast back to float16 before the scale."""
    x = g.input("N", "T", 8)
    g.feeds[0][x] *= 400
    g.dtype = F32
    x = g.Cast(x, to=TensorProto.FLOAT)
    y = g.Mul(x, g.Div(1.0, g.Sqrt(g.Add(g.mean(g.Pow(x, 2.0)), 1e-6))))
    return g.Mul(g.const(g.gain(8), F16), g.Cast(y, to=TensorProto.FLOAT16))


@fuse(RMS, absent=AFFINE, opset=23)
def rms_one_plus_weight(g):
    """Pow and Reciprocal spelling; the scale is 1 + w."""
    x = g.input("N", "T", 8)
    y = g.Mul(x, g.Reciprocal(g.Sqrt(g.Add(g.mean(g.Pow(x, 2.0)), 1e-6))))
    return g.Mul(y, g.Add(1.0, g.weight(8)))


@fuse(RMS, absent=AFFINE)
def rms_opset17(g):
    """Squares by Mul; needs an opset upgrade, under which the ReduceMax after it changes form."""
    x = g.input("N", "T", 8)
    y = g.Div(x, g.Sqrt(g.Add(g.mean(g.Mul(x, x)), 1e-5)))
    return g.ReduceMax(g.Mul(g.gain(8), y), axes=[1])


@fuse(GN, absent=(IN, "Reshape", *AFFINE), opset=21)
def gn_via_instancenorm(g):
    """Reshape, InstanceNormalization, Reshape to Shape(x), then a per-channel affine."""
    x = g.input("N", 6, "H", "W")
    y = instance_norm_groups(g, x, np.ones(2), np.zeros(2))
    return g.affine(g.Reshape(y, g.Shape(x)), 6, 1, 1)


@fuse(GN, absent=("Reshape", *AFFINE), opset=18)
def gn_decomposed_opset18(g):
    """Statistics over a rank-5 view; needs opset 21, where the scale is per channel."""
    y = standardize(g, g.Reshape(g.input("N", 6, 4, 5), ints(-1, 3, 2, 4, 5)), (2, 3, 4))
    return g.affine(g.Reshape(y, ints(-1, 6, 4, 5)), 1, 6, 1, 1)


@fuse(IN, absent=AFFINE)
def in_decomposed(g):
    """Statistics over the spatial axes with a per-channel affine."""
    return g.affine(standardize(g, g.input("N", 4, "H", "W"), (2, 3)), 1, 4, 1, 1)
