import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import normfold
from tests.cases import REGISTRY, judge
from tests.cases.builder import F16, ints, rms_scale, standardize
from tests.helpers import case_of, op_types, optimized, parse, reasons, rewritten, run

LN, RMS = "LayerNormalization", "RMSNormalization"
NONE = np.zeros(0)


def zoom(*factors):
    return np.array([1, 1, *factors], np.float32)


RESPELLED = {
    "Softmax": (11, lambda g, x: g.Softmax(x)),
    "LogSoftmax": (11, lambda g, x: g.LogSoftmax(x, axis=3)),
    "Hardmax": (11, lambda g, x: g.Hardmax(x, axis=2)),
    "Upsample-7": (7, lambda g, x: g.Upsample(x, scales=[1.0, 1.0, 2.0, 1.5])),
    "Upsample-9": (9, lambda g, x: g.Upsample(x, zoom(2, 2.5), mode="linear")),
    "Resize-10 down": (10, lambda g, x: g.Resize(x, zoom(0.6, 0.75))),
    "Resize-10 up": (10, lambda g, x: g.Resize(x, zoom(1.7, 2))),
    "Resize-10 linear": (10, lambda g, x: g.Resize(x, zoom(0.6, 2), mode="linear")),
    "Resize-11": (11, lambda g, x: g.Resize(x, NONE, NONE, ints(2, 4, 9, 9))),
    "Clip": (9, lambda g, x: g.Clip(x, max=0.004)),
    "Pad": (9, lambda g, x: g.Pad(x, pads=[0, 0, 1, 0, 0, 0, 0, 2], value=0.5)),
    "Slice": (9, lambda g, x: g.Slice(x, starts=[1], ends=[-1], axes=[2])),
    "TopK": (9, lambda g, x: g.TopK(x, k=2, out=2)[0]),
    "Split": (
        11,
        lambda g, x: [*g.Split(x, axis=1, out=2), *g.Split(x, axis=1, split=[1, 3], out=2)],
    ),
    "Squeeze": (11, lambda g, x: g.Squeeze(g.Unsqueeze(x, axes=[0, 2]), axes=[0])),
    "Reduce": (11, lambda g, x: g.ReduceSum(g.ReduceMax(x, axes=[1], keepdims=0), axes=[-1])),
    "Scatter": (
        9,
        lambda g, x: g.Scatter(x, np.ones((1, 1, 1, 1), np.int64), g.weight(1, 1, 1, 1)),
    ),
    "AveragePool": (
        11,
        lambda g, x: g.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
    ),
    "GridSample": (16, lambda g, x: g.GridSample(x, g.weight(2, 3, 3, 2), mode="bicubic")),
    "DFT": (17, lambda g, x: g.DFT(g.Unsqueeze(x, ints(-1)))),
    "BatchNormalization": (7, lambda g, x: g.bn(x, 4, spatial=1)),
    "training BatchNormalization": (
        9,
        lambda g, x: g.BatchNormalization(
            x, g.gain(4), g.weight(4), np.zeros(4), np.ones(4), out=5
        )[0],
    ),
    "If": (
        11,
        lambda g, x: g.If(
            g.input(name="flag", values=[True, False]),
            then_branch=g.branch(lambda: g.Softmax(x)),
            else_branch=g.branch(lambda: g.Neg(x)),
        ),
    ),
}


@pytest.mark.parametrize("wanted", [17, 23])
@pytest.mark.parametrize("name", RESPELLED)
def test_op_keeps_its_meaning_at_a_newer_opset(name, wanted):
    opset, build = RESPELLED[name]

    def declared(g):
        outputs = build(g, g.input(2, 4, 5, 7))
        names = outputs if isinstance(outputs, list) else [outputs]
        rank = {"Squeeze": 5, "DFT": 5, "Reduce": 3}.get(name, 4)
        return [helper.make_tensor_value_info(y, TensorProto.FLOAT, [None] * rank) for y in names]

    model = rewritten(declared, opset=opset, raise_to=wanted, check=False).model
    assert model.opset_import[0].version == wanted
    assert model.ir_version == helper.find_min_ir_version_for(model.opset_import)


def test_float16_bounds_stay_float16():
    model = rewritten(
        lambda g: g.Clip(g.input(2, 4), min=0.0), opset=9, dtype=F16, raise_to=17
    ).model
    assert [tensor.data_type for tensor in model.graph.initializer] == [TensorProto.FLOAT16]


def test_roi_align_keeps_its_pixel_convention():
    def build(g):
        return g.RoiAlign(
            g.input(1, 2, 8, 8),
            np.array([[1.0, 1, 6, 5]]),
            ints(0),
            output_height=2,
            output_width=2,
        )

    assert rewritten(build, opset=11, raise_to=17).model.opset_import[0].version == 17


def test_group_norm_18_gets_a_scale_per_channel():
    model = parse(
        """g (float[2, 4, 3] x) => (float[2, 4, 3] y) <float[2] s = {2, -3}, float[2] b = {1, 5}>
        { y = GroupNormalization<num_groups = 2, epsilon = 0.1>(x, s, b) }""",
        opset=18,
    )
    result = normfold.optimize(model, opset=21)
    assert result.report and judge.validity_errors(result.model) == []


@pytest.mark.parametrize(
    ("name", "opset"), [("conv_add_bn_opset11", 11), ("ln_opset11", 17), ("rms_opset17", 23)]
)
def test_opset_rises_only_as_far_as_a_fusion_needs(name, opset):
    report = normfold.inspect(REGISTRY[name]().model)
    assert report.candidate.opset == opset
    # Before 1.30, the case's ReduceMax has no CUDA kernel at opset 23.
    assert report.candidate.oldest_onnxruntime == ("1.30" if opset == 23 else "1.15")


def both_norms(g, x):
    c = g.Mul(x, g.Reciprocal(g.Sqrt(g.Add(g.mean(g.Mul(x, x)), 1e-5))))
    return g.affine(standardize(g, g.Tanh(g.Mul(c, g.gain(7)))), 7)


@pytest.mark.parametrize(
    ("target", "extra", "opset"),
    [
        ("onnxruntime", lambda g, x: g.MaxPool(x, kernel_shape=[1, 1]), 17),
        ("generic", lambda g, x: g.MaxPool(x, kernel_shape=[1, 1]), 23),
        ("generic", lambda g, x: g.Add(x, g.GlobalLpPool(x)), 17),
    ],
)
def test_opset_that_loses_a_kernel_is_avoided_and_other_norms_still_fuse(target, extra, opset):
    result = rewritten(
        lambda g: both_norms(g, extra(g, g.input(2, 4, 5, 7))), opset=13, target=target
    )
    ops = op_types(result.model)
    assert result.model.opset_import[0].version == opset and LN in ops
    assert (RMS in ops) == (opset == 23) == (reasons(result) == [])


def test_op_with_no_equal_keeps_the_opset():
    def build(g):
        return g.affine(standardize(g, g.Resize(g.input(2, 4, 5, 4), zoom(0.6, 2))), 8)

    result = rewritten(build, opset=10)
    assert result.model.opset_import[0].version == 10 and "Resize" in result.report.sites[0].because
    with pytest.raises(normfold.InputError, match="cannot have opset 17"):
        normfold.optimize(case_of(build, opset=10).model, opset=17)


def loaded_ops(model, folder):
    options = judge.ort.SessionOptions()
    options.graph_optimization_level = judge.ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "loaded.onnx")
    judge.ort.InferenceSession(model.SerializeToString(), options)
    return op_types(onnx.load(folder / "loaded.onnx"))


@pytest.mark.parametrize(
    "name", ["ln_mul_reciprocal", "ln_mean_of_squares", "ln_reducesum", "rms_opset17"]
)
def test_kept_opset_leaves_a_spelling_that_onnxruntime_fuses(name, tmp_path):
    case = REGISTRY[name]()
    case.model.opset_import[0].version = 13
    result = optimized(case, opset="keep")
    assert result.model.opset_import[0].version == 13 and reasons(result) == ["opset-too-low"]
    assert loaded_ops(result.model, tmp_path)[0].endswith(LN)


def classic_attention(g):
    x, mask = (
        g.input("N", "T", 8),
        g.input("N", "T", name="mask", values=[np.ones(s, np.int64) for s in ((2, 5), (3, 3))]),
    )
    x = g.affine(standardize(g, x), 8)

    def heads(perm):
        y = g.Add(g.MatMul(x, g.weight(8, 8)), g.weight(8))
        return g.Transpose(g.Reshape(y, ints(0, 0, 2, 4)), perm=perm)

    wide = g.Cast(g.Unsqueeze(g.Unsqueeze(mask, axes=[1]), axes=[2]), to=1)
    scores = g.Div(g.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), 2.0)
    weights = g.Softmax(g.Add(scores, g.Mul(g.Sub(1.0, wide), -1e4)), axis=3)
    y = g.Reshape(
        g.Transpose(g.MatMul(weights, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3]), ints(0, 0, 8)
    )
    return g.affine(standardize(g, g.Add(g.Add(g.MatMul(y, g.weight(8, 8)), g.weight(8)), x)), 8)


def test_opset_stays_where_onnxruntime_would_lose_its_attention_fusion(tmp_path):
    case = case_of(classic_attention, opset=11)
    assert "Attention" in loaded_ops(case.model, tmp_path)
    assert "Attention" in loaded_ops(optimized(case).model, tmp_path)
    assert op_types(optimized(case, target="generic").model).count(LN) == 2


def test_lower_opset_is_refused():
    with pytest.raises(normfold.InputError, match="does not lower"):
        normfold.optimize(case_of(lambda g: rms_scale(g, g.input(2, 8))).model, opset=13)


@pytest.mark.parametrize("is_test", [0, 1])
def test_opset_6_is_lifted_and_folded(is_test):
    model = parse(
        f"""g (float[1, 2, 2] x, float[2, 2, 1] w, float[2] p, float[2] q) => (float[1, 2, 2] y)
        <float[2, 2, 1] w = {{1, 2, 3, 4}}, float[2] p = {{4, 1}}, float[2] q = {{1, -1}}> {{
            c = Conv(x, w)
            n = BatchNormalization<is_test = {is_test}, epsilon = 0.0>(c, p, q, q, p)
            y = Mul<broadcast = 1, axis = 1>(n, q)
        }}""",
        opset=6,
        ir_version=3,
    )
    result = normfold.optimize(model)
    assert op_types(result.model) == ["Conv"] and judge.validity_errors(result.model) == []
    assert result.report.mode_changes == ({} if is_test else {"BatchNorm": 1})
    np.testing.assert_allclose(
        run(result.model, x=np.ones((1, 2, 2), np.float32))[0], [[[5, 5], [-7, -7]]]
    )


def test_ir_3_initializers_stay_constants_when_the_ir_version_rises():
    model = optimized(REGISTRY["ir3_opset7"](), opset=17).model
    assert [info.name for info in model.graph.input] == ["x"]


def test_default_axes_and_uncalled_functions_stay_valid():
    model = parse(
        """g (float[2, 3, 4, 4] x) => (float[2, 3, 4, 4] y) { y = MeanVarianceNormalization(x) }
        <domain: "local", opset_import: ["": 13]>
        spare (a) => (b) { b = ReduceMax<axes = [1]>(a) }""",
        opset=13,
    )
    result = normfold.optimize(model, opset=18)
    assert result.report and judge.validity_errors(result.model) == []
