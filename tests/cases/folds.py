"""BatchNorms that must be folded."""

import onnx
from onnx import TensorProto, helper

from tests.cases.builder import F16, F32, F64, ints
from tests.cases.registry import fold

ARITHMETIC = ("Mul", "Add", "Sub", "Div")


@fold({"Conv": 1}, ARITHMETIC)
def conv2d_bn(g):
    """Padded, strided, dilated Conv with a bias, then BN with a non-default epsilon."""
    x = g.input("N", 3, "H", "W")
    return g.bn(g.conv(x, 3, 4, pads=[2, 1, 2, 1], strides=[2, 1], dilations=[2, 1]), 4)


@fold({"Conv": 1}, ARITHMETIC)
def conv1d_no_bias_bn(g):
    """Conv without a bias; BN omits epsilon and has variances small enough for it to matter."""
    scale, bias, mean, variance = g.stats(4)
    y = g.conv(g.input("N", 3, "W"), 3, 4, (3,), bias=False)
    return g.BatchNormalization(y, scale, bias, mean, variance * 1e-4)


@fold({"Conv": 1}, ARITHMETIC)
def conv_grouped_bn(g):
    """Conv with two groups."""
    return g.bn(g.conv(g.input("N", 4, "H", "W"), 4, 6, group=2), 6)


@fold({"Conv": 1}, ARITHMETIC)
def conv_depthwise_bn(g):
    """Depthwise Conv with a channel multiplier of two."""
    return g.bn(g.conv(g.input("N", 3, "H", "W"), 3, 6, group=3, bias=False), 6)


@fold({"ConvTranspose": 1}, ARITHMETIC)
def convtranspose_bn(g):
    """Equal channel counts, so scaling the wrong weight axis raises no shape error."""
    x = g.input("N", 4, "H", "W")
    return g.bn(g.ConvTranspose(x, g.weight(4, 4, 2, 2), g.weight(4), strides=[2, 2]), 4)


@fold({"ConvTranspose": 1}, ARITHMETIC)
def convtranspose_grouped_bn(g):
    """With groups, an output channel is spread over both leading weight axes."""
    return g.bn(g.ConvTranspose(g.input("N", 4, "H", "W"), g.weight(4, 3, 2, 2), group=2), 6)


@fold({"Gemm": 1}, ARITHMETIC)
def gemm_alpha_beta_bn(g):
    """Gemm with alpha, beta and transB on a square weight."""
    x = g.input("N", 5)
    return g.bn(g.Gemm(x, g.weight(5, 5), g.weight(5), alpha=0.7, beta=-1.6, transB=1), 5)


@fold(absent=("Mul",))
def matmul_add_bn(g):
    """A dense layer spelled MatMul + Add."""
    return g.bn(g.Add(g.MatMul(g.input("N", 5), g.weight(5, 4)), g.weight(4)), 4)


@fold(absent=("Mul",))
def matmul_reshape_bn(g):
    """Rank-3 MatMul flattened to (tokens, channels) before BN."""
    y = g.MatMul(g.input("N", "T", 5), g.weight(5, 4))
    return g.bn(g.Reshape(y, ints(-1, 4)), 4)


@fold({"Conv": 3}, ARITHMETIC)
def shared_conv_weight(g):
    """One weight and bias serve three Convs: two with different BNs and one with none."""
    weight, bias = g.const(g.weight(4, 3, 3, 3)), g.const(g.weight(4))
    a, b, c = (g.Conv(g.input("N", 3, "H", "W", name=name), weight, bias) for name in "abc")
    return g.bn(a, 4), g.bn(b, 4), c


@fold({"Conv": 1}, ARITHMETIC)
def weights_in_constant_nodes(g):
    """Every parameter is a Constant node."""
    g.constant_nodes = True
    return g.bn(g.conv(g.input("N", 3, "H", "W"), 3, 4), 4)


@fold({"Conv": 1}, ARITHMETIC)
def weights_behind_ops(g):
    """The weight sits behind Cast and Transpose, the statistics behind Identity."""
    weight = g.Cast(g.const(g.weight(3, 3, 3, 4), F16), to=TensorProto.FLOAT)
    y = g.Conv(g.input("N", 3, "H", "W"), g.Transpose(weight, perm=[3, 2, 0, 1]))
    return g.BatchNormalization(y, *map(g.Identity, g.stats(4)))


@fold({"Conv": 1}, ARITHMETIC)
def frozen_bn_mul_add(g):
    """Frozen BN as a per-channel Mul and Add."""
    return g.affine(g.conv(g.input("N", 3, "H", "W"), 3, 4, bias=False), 4, 1, 1)


@fold({"Conv": 1}, ARITHMETIC)
def frozen_bn_sub_div(g):
    """Frozen BN written out in full: the deviation is computed in the graph, operands commuted."""
    scale, bias, mean, variance = g.stats(1, 4, 1, 1)
    y = g.Sub(g.conv(g.input("N", 3, "H", "W"), 3, 4), mean)
    return g.Add(bias, g.Mul(scale, g.Div(y, g.Sqrt(g.Add(variance, 1e-2)))))


@fold({"Conv": 1}, ARITHMETIC, dtype=F16)
def conv_bn_fp16(g):
    """Everything in float16."""
    return g.bn(g.conv(g.input("N", 3, "H", "W"), 3, 4), 4)


@fold({"Conv": 1}, ARITHMETIC, dtype=F16)
def conv_fp16_bn_fp32(g):
    """A float16 Conv whose BN keeps float32 parameters; the new bias must be float16."""
    y = g.conv(g.input("N", 3, "H", "W"), 3, 4, bias=False)
    return g.BatchNormalization(y, *(g.const(value, F32) for value in g.stats(4)))


@fold({"Gemm": 1}, ARITHMETIC, dtype=F64)
def gemm_bn_double(g):
    """Everything in float64; a detour through float32 fails parity."""
    return g.bn(g.Gemm(g.input("N", 5), g.weight(5, 4), g.weight(4)), 4)


@fold({"Conv": 2, "If": 1}, ARITHMETIC)
def bn_in_if(g):
    """Both branches use one outer-scope weight, each with its own BN."""
    x, weight = g.input("N", 3, "H", "W"), g.const(g.weight(4, 3, 3, 3))
    a, b = (g.branch(lambda: g.bn(g.Conv(x, weight), 4)) for _ in range(2))
    return g.If(g.input(name="flag", values=[True, False]), then_branch=a, else_branch=b)


@fold(absent=ARITHMETIC)
def bn_in_function(g):
    """A local Conv + BN function, called twice with different parameters and epsilons."""
    formals = ["in", "w", "scale", "bias", "mean", "var"]
    nodes, y = g.nested(lambda: g.BatchNormalization(g.Conv(*formals[:2]), *formals[2:]))
    nodes[-1].attribute.add(name="epsilon", ref_attr_name="eps", type=onnx.AttributeProto.FLOAT)
    opsets = [helper.make_opsetid("", g.opset)]
    g.functions.append(helper.make_function("local", "Block", formals, [y], nodes, opsets, ["eps"]))
    y = g.input("N", 3, "H", "W")
    for eps in (1e-2, 0.2):
        y = g.Relu(g.Block(y, g.weight(3, 3, 2, 2), *g.stats(3), eps=eps, domain="local"))
    return y


@fold({"Conv": 1}, ARITHMETIC, opset=7, ir_version=3)
def ir3_opset7(g):
    """IR version 3 lists every initializer as an input, yet they are constants."""
    y = g.bn(g.conv(g.input("N", 3, "H", "W"), 3, 4, bias=False), 4, spatial=1)
    g.inputs += [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in g.initializers]
    return y


@fold({"Conv": 2}, ARITHMETIC, opset=9)
def conv_bn_chain_opset9(g):
    """Conv, BN, Conv, BN with no activation between."""
    y = g.bn(g.conv(g.input("N", 3, "H", "W"), 3, 4), 4)
    return g.bn(g.conv(y, 4, 2, pads=[1] * 4), 2)


@fold({"Conv": 1}, ARITHMETIC, opset=11)
def conv_add_bn_opset11(g):
    """The Conv's bias is a separate Add in front of the BN."""
    y = g.conv(g.input("N", 3, "H", "W"), 3, 4, bias=False)
    return g.bn(g.Add(y, g.weight(1, 4, 1, 1)), 4)


@fold({"Conv": 1}, ARITHMETIC)
def bn_before_unpadded_conv(g):
    """BN folds forward into a grouped Conv that has no padding."""
    return g.conv(g.bn(g.Relu(g.input("N", 4, "H", "W")), 4), 4, 6, group=2)


@fold({"Gemm": 1}, ARITHMETIC)
def bn_before_gemm(g):
    """BN folds forward into a Gemm with alpha, beta and transB."""
    y = g.bn(g.input("N", 5), 5)
    return g.Gemm(y, g.weight(5, 5), g.weight(5), alpha=1.3, beta=0.5, transB=1)


@fold(absent=ARITHMETIC)
def concat_bn(g):
    """BN after a channel Concat splits over the Convs that feed it."""
    x = g.input("N", 3, "H", "W")
    parts = g.conv(x, 3, 2, (1, 1)), g.conv(x, 3, 3, bias=False, pads=[1] * 4)
    return g.bn(g.Concat(*parts, axis=1), 5)
