import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import normfold
from tests.cases.builder import F16, F32, ints, standardize
from tests.helpers import case_of, initializer, op_types, reasons, rewritten

BN = "BatchNormalization"


def image(g, channels=4):
    return g.input("N", channels, 6, 6)


def conv(g, channels=4):
    return g.conv(image(g, 3), 3, channels)


def positive(g, x):
    return g.Add(g.Mul(x, abs(g.gain(4, 1, 1))), g.weight(4, 1, 1))


def between_casts(g):
    g.dtype = F16
    y = g.Cast(conv(g), to=TensorProto.FLOAT)
    return g.Cast(
        g.BatchNormalization(y, *(g.const(v, F32) for v in g.stats(4))), to=TensorProto.FLOAT16
    )


def three_projections(g):
    x = g.affine(g.input("N", "T", 8), 8)
    return [g.Add(g.MatMul(x, g.weight(8, 4)), g.weight(4)) for _ in range(3)]


def readers_that_join(g):
    x = g.affine(g.input("N", 4), 4)
    y = g.Add(g.MatMul(x, g.weight(4, 2)), g.weight(2))
    return g.Gemm(g.Concat(y, x, axis=1), g.weight(6, 2))


def tiled_instance_norm(g):
    y = g.Reshape(g.conv(g.input(2, 3, 6, 6), 3, 4), ints(1, -1, 4, 4))
    return g.Reshape(
        g.BatchNormalization(y, *(np.tile(v, 2) for v in g.stats(4))), ints(2, 4, 4, 4)
    )


def tiled_at_run_time(g):
    y = conv(g)
    tiled = (g.Tile(vector, g.Shape(y, end=1)) for vector in g.stats(4))
    return g.Reshape(g.BatchNormalization(g.Reshape(y, ints(1, -1, 4, 4)), *tiled), g.Shape(y))


def expanded_constants(g):
    shape = g.Shape(y := conv(g))
    return g.Add(g.Mul(g.Expand(g.gain(4, 1, 1), shape), y), g.Expand(g.weight(4, 1, 1), shape))


def shuffled(g, x):
    groups = g.Transpose(g.Reshape(x, ints(0, 2, 3, 4, 4)), perm=[0, 2, 1, 3, 4])
    return g.Reshape(groups, ints(0, 6, 4, 4))


def chunks(g, second_start):
    y = conv(g)
    first, second = (g.Slice(y, ints(at), ints(at + 2), ints(1)) for at in (0, second_start))
    return [g.bn(first, 2), second]


def two_convs(g, join):
    return join(g.conv(x := image(g), 4, 4), g.conv(x, 4, 4))


def shape_also_read(g):
    y = conv(g)
    return g.Reshape(g.bn(y, 4), g.Shape(y))


def hard_swish(g):
    x = image(g)
    return g.Div(g.Mul(x, g.Clip(g.Add(x, 3.0), 0.0, 6.0)), 6.0)


FOLDS = {
    "Conv 3-D": (lambda g: g.bn(g.conv(g.input("N", 2, 4, 4, 4), 2, 3, (2, 2, 2)), 3), "Conv"),
    "Gemm, row bias": (
        lambda g: g.bn(g.Gemm(g.input(5, 3), g.weight(5, 4), g.weight(3, 1), transA=1), 4),
        "Gemm",
    ),
    "weight first": (lambda g: g.bn(g.MatMul(g.weight(4, 5), g.input("N", 5, 4)), 4), "MatMul Add"),
    "fused norm": (
        lambda g: g.bn(g.InstanceNormalization(image(g), g.gain(4), g.weight(4)), 4),
        "InstanceNormalization",
    ),
    "layer scale": (
        lambda g: g.Mul(g.LayerNormalization(g.input("N", 8), g.gain(8)), g.gain(8)),
        "LayerNormalization",
    ),
    "Transpose": (lambda g: g.affine(g.Transpose(conv(g), perm=[0, 2, 3, 1]), 4), "Conv Transpose"),
    "MaxPool": (lambda g: positive(g, g.MaxPool(conv(g), kernel_shape=[2, 2])), "Conv MaxPool"),
    "Relu": (lambda g: g.Mul(g.Relu(conv(g)), abs(g.gain(4, 1, 1))), "Conv Relu"),
    "two branches": (
        lambda g: g.bn(g.Sub(g.conv(x := image(g), 4, 4), g.conv(g.Tanh(x), 4, 4)), 4),
        "Conv Conv Sub Tanh",
    ),
    "Split": (lambda g: [g.bn(y, 2) for y in g.Split(conv(g), axis=1, out=2)], "Conv Split"),
    "pool and Flatten": (
        lambda g: g.Gemm(
            g.Flatten(g.AveragePool(g.bn(image(g), 4), kernel_shape=[3, 3])), g.weight(64, 2)
        ),
        "AveragePool Flatten Gemm",
    ),
    "into a Concat": (
        lambda g: g.conv(g.Concat(g.bn(x := image(g), 4), x, axis=1), 8, 2),
        "Concat Conv",
    ),
    "readers that join again": (readers_that_join, "MatMul Concat Gemm"),
    "several readers": (three_projections, "MatMul Add MatMul Add MatMul Add"),
    "padded Conv": (lambda g: g.conv(g.bn(image(g), 4), 4, 2, pads=[1] * 4), "Add Conv"),
    "mixed precision": (between_casts, "Conv"),
    "tracked InstanceNorm": (tiled_instance_norm, "Conv"),
    "tracked InstanceNorm, any batch": (tiled_at_run_time, "Conv"),
    "expanded constants": (expanded_constants, "Conv"),
    "expanded activation": (
        lambda g: g.Mul(g.Expand(conv(g), ints(2, 1, 1, 1, 1)), g.gain(4, 1, 1)),
        "Conv Expand",
    ),
    "Neg": (lambda g: g.bn(g.Neg(conv(g)), 4), "Conv"),
    "pixel shuffle": (
        lambda g: g.bn(g.DepthToSpace(conv(g, 8), blocksize=2, mode="CRD"), 2),
        "Conv DepthToSpace",
    ),
    "channel shuffle": (
        lambda g: g.bn(shuffled(g, conv(g, 6)), 6),
        "Conv Reshape Transpose Reshape",
    ),
    "chunks": (lambda g: chunks(g, 2), "Conv Slice Slice"),
    "RGB to BGR": (
        lambda g: g.conv(g.Gather(g.bn(image(g, 3), 3), ints(2, 1, 0), axis=1), 3, 2),
        "Gather Conv",
    ),
    "first token": (
        lambda g: g.Gemm(
            g.Gather(g.affine(g.input("N", "T", 8), 8), np.int64(0), axis=1), g.weight(8, 2)
        ),
        "Gather Gemm",
    ),
    "Max of branches": (lambda g: positive(g, two_convs(g, g.Max)), "Conv Conv Max"),
    "any depth": (
        lambda g: g.Mul(
            g.MatMul(g.weight(4, 2), g.Slice(g.input("N", 3), ints(0), ints(2))), g.gain(4, 1)
        ),
        "Slice MatMul",
    ),
    "shape also read": (shape_also_read, "Conv Shape Reshape"),
}
NEAR_MISSES = {
    "negative scale over MaxPool": lambda g: g.bn(g.MaxPool(conv(g), kernel_shape=[2, 2]), 4),
    "negative scale over Max": lambda g: g.bn(two_convs(g, g.Max), 4),
    "overlapping slices": lambda g: chunks(g, 1),
    "pixels of different scales": lambda g: g.conv(
        g.DepthToSpace(g.bn(image(g, 8), 8), blocksize=2), 2, 2
    ),
    "a channel taken twice": lambda g: g.bn(g.Gather(conv(g), ints(0, 1, 1), axis=1), 3),
    "shift over Relu": lambda g: g.bn(g.Relu(conv(g)), 4),
    "pool that counts padding": lambda g: g.bn(
        g.AveragePool(conv(g), kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1), 4
    ),
    "one branch is no Conv": lambda g: g.bn(
        g.Add(g.conv(x := image(g), 4, 4, (1, 1)), g.Tanh(x)), 4
    ),
    "one reader is no Conv": lambda g: [g.conv(y := g.bn(image(g), 4), 4, 2), g.Tanh(y)],
    "channels moved away": lambda g: g.bn(g.Transpose(conv(g), perm=[0, 2, 1, 3]), 4),
    "quantized activation": lambda g: g.bn(
        g.DequantizeLinear(g.QuantizeLinear(conv(g), 0.05), 0.05), 4
    ),
}


@pytest.mark.parametrize("name", FOLDS)
def test_fold(name):
    build, expected = FOLDS[name]
    result = rewritten(build, target="generic", fold_scales=True)
    assert sorted(op_types(result.model)) == sorted(expected.split())


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss_is_left_with_a_reason(name):
    result = rewritten(NEAR_MISSES[name], check=False)
    assert result.report.rewrites == [] and len(reasons(result)) == 1


@pytest.mark.parametrize(
    ("target", "expected"), [("onnxruntime", [BN]), ("generic", ["Mul", "Add"])]
)
def test_what_cannot_be_absorbed_ends_in_its_cheapest_form(target, expected):
    result = rewritten(lambda g: g.affine(g.affine(image(g), 4, 1, 1), 4, 1, 1), target=target)
    assert op_types(result.model) == expected and reasons(result) == ["no-linear-neighbour"]


def test_clip_absorbs_the_scalars_around_it():
    assert op_types(rewritten(hard_swish).model) == ["HardSwish"]


def test_hard_swish_below_its_opset_is_never_hard_sigmoid_and_mul():
    assert op_types(rewritten(hard_swish, opset=13).model) == ["HardSwish"]
    assert rewritten(hard_swish, opset=13, raise_to="keep").report.rewrites == []


@pytest.mark.parametrize(("shift", "first"), [(2.0, "HardSigmoid"), (1e6, "Add")])
def test_clip_absorbs_no_shift_that_cancels(shift, first):
    result = rewritten(lambda g: g.Div(g.Clip(g.Add(image(g), shift), 0.0, 3.0), 3.0))
    assert op_types(result.model)[0] == first


def test_clip_with_another_floor_absorbs_nothing():
    result = rewritten(lambda g: g.Div(g.Clip(g.Add(image(g), 3.0), 1.0, 6.0), 6.0), check=False)
    assert result.report.rewrites == []


def test_weights_are_computed_in_float64_and_rounded_once():
    case = case_of(lambda g: g.bn(g.conv(g.Mul(image(g), g.gain(4, 1, 1)), 4, 4, bias=False), 4))
    gain, weight, scale, _, _, variance = (
        numpy_helper.to_array(tensor).astype(np.float64) for tensor in case.model.graph.initializer
    )
    factor = scale / np.sqrt(variance + float(np.float32(1e-2)))
    model = normfold.optimize(case.model, fold_scales=True).model
    folded = numpy_helper.to_array(initializer(model, model.graph.node[0].input[1]))
    np.testing.assert_array_equal(folded, (weight * gain * factor.reshape(4, 1, 1, 1)).astype(F32))


@pytest.mark.parametrize(("dtype", "zero"), [(np.int8, 0), (np.uint8, 131), (np.int8, -5)])
def test_quantized_weights_stay_quantized_with_positive_steps(dtype, zero):
    def build(g):
        stored = (g.rng.integers(-120, 120, (4, 3, 3, 3)) + zero).astype(dtype)
        weight = g.DequantizeLinear(stored, abs(g.gain(4)) / 100, np.full(4, zero, dtype), axis=0)
        return g.bn(g.Conv(image(g, 3), weight), 4)

    model = rewritten(build).model
    assert op_types(model) == ["DequantizeLinear", "Conv"]
    stored, steps, _ = (
        numpy_helper.to_array(initializer(model, n)) for n in model.graph.node[0].input
    )
    assert stored.dtype == dtype and (steps > 0).all()


def test_gelu_keeps_its_constants():
    def build(g):
        x = g.MatMul(g.input("N", 8), g.weight(8, 8))
        gelu = g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5)
        return g.MatMul(gelu, g.weight(8, 4))

    assert rewritten(build).report.rewrites == []


def test_attention_keeps_its_scale():
    def build(g):
        x = g.input("N", "T", 8)
        queries = g.Mul(g.Add(g.MatMul(x, g.weight(8, 8)), g.weight(8)), 0.35)
        return g.Softmax(g.MatMul(queries, g.Transpose(x, perm=[0, 2, 1])))

    assert rewritten(build).report.rewrites == []


def test_norm_left_for_the_runtime_keeps_its_scale_and_shift():
    def build(g):
        return g.MatMul(g.affine(standardize(g, g.input("N", "T", 8)), 8), g.weight(8, 4))

    assert rewritten(build, opset=13, raise_to="keep").report.rewrites == []


def test_unshared_weight_is_replaced_not_copied(wide):
    assert normfold.optimize(wide.model).model.ByteSize() < wide.model.ByteSize()


def test_shift_that_is_there_to_round_is_not_cancelled():
    def build(g):
        whole = g.Sub(g.Add(g.input("N", 4), 12582912.0), 12582912.0)
        return g.Gemm(whole, g.weight(4, 2), g.weight(2))

    assert rewritten(build, check=False).report.rewrites == []


@pytest.mark.parametrize("is_near", [True, False])
def test_parameters_behind_cast_like_are_stored_only_near_a_norm(is_near):
    def build(g):
        y = g.bn(conv(g), 4) if is_near else conv(g)
        y = g.Clip(y, g.CastLike(0.0, y), g.CastLike(6.0, y))
        return g.Conv(y, g.weight(2, 4, 1, 1), g.Expand(g.CastLike(0.5, y), ints(2)))

    assert (op_types(rewritten(build).model) == ["Conv", "Clip", "Conv"]) == is_near


def into_one_concat(g, count, **attributes):
    x = image(g)
    parts = [g.bn(g.Relu(x), 4) for _ in range(count)]
    return g.conv(g.Concat(*parts, axis=1), 4 * count, 2, **attributes)


@pytest.mark.parametrize(
    "build",
    [
        lambda g: into_one_concat(g, 12),
        lambda g: into_one_concat(g, 12, pads=[1] * 4),
        lambda g: [g.bn(part, 2) for part in g.Split(conv(g, 24), axis=1, out=12)],
    ],
    ids=["Concat", "Concat and padding", "Split"],
)
def test_batch_norms_around_one_join_move_in_one_rewrite(build):
    result = rewritten(build, target="generic")
    assert len(result.report.rewrites) == 1 and BN not in op_types(result.model)


def test_batch_norm_that_cannot_come_along_holds_no_other_back():
    def build(g):
        y = g.MaxPool(conv(g), kernel_shape=[2, 2])
        first, second = g.Split(y, axis=1, out=2)
        return g.Mul(first, abs(g.gain(2, 1, 1))), g.bn(second, 2)

    assert op_types(rewritten(build, fold_scales=True).model) == ["Conv", "MaxPool", "Split", BN]
