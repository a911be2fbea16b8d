"""A result loads on every target that is named, and the summary says where else it does not."""

import numpy as np
import onnx
import onnxruntime
import pytest

import normfold
from normfold.io.traits import traits_of
from normfold.targets import catalog
from normfold.targets.rules import UNKNOWN, Call
from tests.cases.builder import ints, rms_scale, standardize
from tests.helpers import DEMO, case_of, graph, op_types, parse, reasons, rewritten, run

RELEASES = [
    f"{name}:{version}".rstrip(":")
    for name, family in catalog.FAMILIES.items()
    for version in family.releases
]


def resolved(*names, installed=None):
    return catalog.resolve(names, lambda runtime: installed)


@pytest.fixture(scope="module")
def fused_demo():
    return normfold.optimize(DEMO, check=False).model


@pytest.mark.parametrize("name", RELEASES)
def test_fused_model_is_brought_within_each_target(name, fused_demo):
    result = normfold.optimize(fused_demo, target=name, strict=True)
    assert not list(resolved(name).objections(traits_of(result.model)))
    onnx.checker.check_model(result.model, full_check=True)


def test_a_name_means_the_installed_release_or_the_usual_one():
    assert resolved("openvino", installed="2024.6.0-17404").name == "openvino:2024.6"
    assert resolved("tensorrt", installed="99").name == "tensorrt:8.6"


def test_several_targets_get_what_all_have():
    both = resolved("tensorrt:10.15", "rknn")
    assert both.max_opset == 19 and not both.legal(Call("RMSNormalization", 23))
    assert both.legal(Call("LayerNormalization", 17))
    assert not both.legal(Call("LayerNormalization", 17, outputs=[UNKNOWN] * 2))


@pytest.mark.parametrize("name", ["tvm", "onnxruntime:1.17", "tensorrt:new", "generic:1"])
def test_unknown_target_is_refused(name):
    with pytest.raises(normfold.InputError):
        resolved(name)


def test_summary_says_where_the_result_no_longer_runs():
    (note,) = normfold.optimize(DEMO, check=False).report.notes
    assert "OpenVINO before 2026.3" in note and "--target" in note
    assert normfold.optimize(DEMO, check=False, opset="keep").report.notes == []


def test_input_beyond_the_target_is_refused_with_the_cause():
    model = parse("g (float[1,1,2,4] x) => (float[] y) { y = Attention(x, x, x) }", 23, 11)
    with pytest.raises(normfold.InputError, match=r"beyond rknn.*Attention"):
        normfold.optimize(model, target="rknn")


@pytest.mark.parametrize(("target", "operands"), [("ncnn", 3), ("mnn", 2)])
def test_layer_norm_gets_a_bias_only_where_it_needs_one(target, operands):
    result = rewritten(lambda g: g.LayerNormalization(g.input("N", 8), g.gain(8)), target=target)
    assert [len(node.input) for node in result.model.graph.node] == [operands]


OWN_NORMS = {
    "SimplifiedLayerNormalization<axis=-1, epsilon=1e-5>(x, p)": "[2, 3, 4]",
    "com.microsoft.SkipLayerNormalization<epsilon=1e-5>(x, x, p, p, p)": "[2, 3, 4]",
    "com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>(x, x, p)": "[2, 3, 4]",
}


@pytest.mark.parametrize("call", OWN_NORMS)
def test_onnxruntimes_own_norms_become_standard_for_others(call):
    shape = OWN_NORMS[call]
    model = parse(
        f"g (float{shape} x) => (float{shape} y) <float[4] p = {{1, 2, -3, 4}}> {{ y = {call} }}"
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    assert len(normfold.inspect(model).sites) == 1
    assert op_types(normfold.optimize(model).model) == op_types(model)
    result = normfold.optimize(model, target="generic").model
    assert op_types(result)[-1] in ("LayerNormalization", "RMSNormalization")
    x = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
    np.testing.assert_allclose(run(result, x=x)[0], run(model, x=x)[0], atol=1e-5)


def test_onnxruntimes_group_norm_becomes_standard_for_others():
    call = "com.microsoft.GroupNorm<groups=2, epsilon=1e-5, activation=0>(x, p, p)"
    model = parse(
        f"g (float[2,3,3,4] x) => (float[2,3,3,4] y) <float[4] p = {{1,2,-3,4}}> {{ y = {call} }}"
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    result = normfold.optimize(model, target="generic").model
    x = np.random.default_rng(0).standard_normal((2, 3, 3, 4), np.float32)
    sets, p = x.reshape(2, 9, 2, 2), np.array([1, 2, -3, 4])
    y = (sets - sets.mean((1, 3), keepdims=True)) / np.sqrt(sets.var((1, 3), keepdims=True) + 1e-5)
    np.testing.assert_allclose(run(result, x=x)[0], y.reshape(x.shape) * p + p, atol=1e-5)


def sampled_rms(mode):
    def build(g):
        y = g.GridSample(g.input(1, 2, 4, 4), g.input(1, 3, 3, 2, name="grid"), mode=mode)
        return rms_scale(g, y)

    return build


def grid_sample_modes(model):
    return {call.attributes.get("mode") for call in traits_of(model).calls} - {None}


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("target", ["tensorrt:10.15", ["onnxruntime", "tensorrt:11"]])
def test_grid_sample_never_gets_a_mode_that_tensorrt_misreads(mode, target):
    result = rewritten(sampled_rms(mode), target=target)
    assert not grid_sample_modes(result.model) & {"linear", "cubic"}
    assert ("RMSNormalization" in op_types(result.model)) == (mode == "bilinear")


def test_linear_grid_sample_is_written_as_the_default_for_every_target():
    assert not grid_sample_modes(rewritten(sampled_rms("bilinear")).model)


def test_cubic_grid_sample_holds_the_opset_back_only_where_it_is_a_trap():
    result = rewritten(sampled_rms("bicubic"))
    assert op_types(result.model) == ["GridSample", "RMSNormalization"]
    assert grid_sample_modes(result.model) == {"cubic"}
    (note,) = result.report.notes
    assert "TensorRT, " in note  # All releases, though the newest have RMSNormalization.


@pytest.mark.parametrize("target", ["tensorrt:10.15", "openvino:2026.2"])
@pytest.mark.parametrize(
    ("mode", "opset", "modes"), [("linear", 20, set()), ("cubic", 19, {"bicubic"})]
)
def test_input_with_a_new_grid_sample_mode_is_brought_within(target, mode, opset, modes):
    text = f"""g (float[1,2,4,4] x, float[1,3,3,2] at) => (float[1,2,3,3] y) {{
        y = GridSample<mode="{mode}">(x, at) }}"""
    result = normfold.optimize(parse(text, 20, 9), target=target, strict=True).model
    assert (traits_of(result).opset, grid_sample_modes(result)) == (opset, modes)


@pytest.mark.parametrize(
    ("target", "precision", "count"),
    [
        ("tensorrt:11", "float16-safe", 1),
        (["onnxruntime", "tensorrt:11.2"], "float16-safe", 1),
        ("tensorrt:11", "float16", 0),
        ("tensorrt:11", None, 0),
        ("tensorrt:10.15", "float16-safe", 0),
    ],
)
def test_precision_that_does_nothing_on_the_target_gets_a_note(target, precision, count):
    model = case_of(lambda g: g.MatMul(g.input("N", 8), g.weight(8, 8))).model
    notes = normfold.optimize(model, target=target, precision=precision).report.notes
    assert sum("no FP16 flag" in note and "--precision float16." in note for note in notes) == count


def layer_scale(g, scale):
    return g.Mul(g.Add(g.MatMul(g.input("N", 4), np.ones((4, 4))), g.weight(4)), np.array(scale))


@pytest.mark.parametrize(
    ("scale", "anyway", "stays"),
    [
        ([9, 0.1, 0.2, 0.3], False, True),
        ([9, 0.1, 0.2, 0.3], True, False),
        ([3, 3.1, 3, 3], False, False),
    ],
)
def test_uneven_scale_stays_out_of_the_weight(scale, anyway, stays):
    result = rewritten(lambda g: layer_scale(g, scale), fold_scales=anyway)
    assert ("Mul" in op_types(result.model)) == stays


@pytest.mark.parametrize(("threshold", "left"), [(0.0, ["exact-values"]), (1.5, [])])
def test_norm_stays_where_a_tie_with_the_mean_decides(threshold, left):
    case = case_of(lambda g: g.Greater(standardize(g, g.input("N", 7)), threshold))
    assert reasons(normfold.optimize(case.model)) == left


def channels_last_group_norm(channels, batch=2):
    def build(g):
        x = g.Transpose(g.conv(g.input(batch, 3, 6, 6), 3, channels), perm=[0, 2, 3, 1])
        y = standardize(g, g.Reshape(x, ints(-1, 4, 4, 8, channels // 8)), (1, 2, 4))
        y = g.affine(g.Reshape(y, ints(-1, 4, 4, channels)), channels)
        return g.Transpose(y, perm=[0, 3, 1, 2])

    return case_of(build).model


@pytest.mark.parametrize(
    ("target", "channels", "is_left"),
    [("openvino", 64, True), ("openvino", 128, False), ("generic", 64, False)],
)
def test_narrow_group_norm_keeps_its_channels_last_for_openvino(target, channels, is_left):
    result = normfold.optimize(channels_last_group_norm(channels), target=target)
    assert ("Sqrt" in op_types(result.model)) == ("no-faster-form" in reasons(result)) == is_left


@pytest.mark.parametrize(
    ("target", "channels", "batch", "transposes"),
    [
        ("onnxruntime:1.30", 64, 2, 2),
        ("onnxruntime:1.27", 64, 2, 0),
        ("onnxruntime:1.30", 128, 2, 0),
        ("onnxruntime:1.30", 64, "N", 0),
    ],
)
def test_narrow_group_norm_is_transposed_only_where_that_is_free(
    target, channels, batch, transposes, tmp_path
):
    result = normfold.optimize(channels_last_group_norm(channels, batch), target=target)
    assert "Sqrt" not in op_types(result.model)
    assert op_types(result.model).count("Transpose") == transposes
    assert normfold.optimize(result.model, target=target).model.graph == result.model.graph

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    onnxruntime.InferenceSession(result.model.SerializeToString(), options)
    assert "Transpose" not in op_types(onnx.load(tmp_path / "loaded.onnx"))


@pytest.mark.parametrize(
    ("target", "count"),
    [("openvino:2026.3", 0), ("mnn", 0), ("tensorrt:8.6", 0), ("tensorrt:9", 1)],
)
def test_local_functions_are_inlined_for_who_has_none(target, count):
    model = parse("""g (float[2] x) => (float[2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 17]> F(a) => (b) { b = Tanh(a) }""")
    assert len(normfold.optimize(model, target=target, strict=True).model.functions) == count


@pytest.mark.parametrize(
    ("target", "scale", "is_apart"),
    [
        ("openvino:2026.3", "n,1,8", True),
        ("onnxruntime:1.20", "n,1,8", True),
        ("onnxruntime:1.24", "n,1,8", False),
        ("openvino:2026.3", "8", False),
    ],
)
def test_broadcast_scale_leaves_the_layer_norm_where_it_must(target, scale, is_apart):
    model = parse(f"""g (float[n,5,8] x, float[{scale}] s) => (float[n,5,8] y) {{
        y = LayerNormalization(x, s) }}""")
    result = normfold.optimize(model, target=target, strict=True)
    assert op_types(result.model)[-1] == ("Mul" if is_apart else "LayerNormalization")


@pytest.mark.parametrize(
    ("target", "stays"),
    [("openvino:2026.2", False), ("onnxruntime:1.18", False), ("onnxruntime:1.19", True)],
)
def test_layer_norm_statistics(target, stays):
    model = parse("""g (float[n,8] x, float[8] s) => (float[n,8] y, float[n,1] mean) {
        y, mean = LayerNormalization(x, s) }""")
    result = normfold.optimize(model, target=target, strict=True)
    norms = [node for node in result.model.graph.node if node.op_type == "LayerNormalization"]
    assert any(any(node.output[1:]) for node in norms) == stays


def test_layer_norm_from_before_the_standard_had_it():
    text = "g (float[n,8] x, float[8] s) => (float[n,8] y) { y = LayerNormalization(x, s) }"
    result = normfold.optimize(parse(text, opset=12), target="tensorrt", strict=True)
    onnx.checker.check_model(result.model, full_check=True)
    assert op_types(result.model) == ["LayerNormalization"]


def test_input_with_onnxruntimes_norm_did_not_load_elsewhere_either():
    model = parse("""g (float[n,8] x, float[8] s) => (float[n,8] y) {
        y = SimplifiedLayerNormalization(x, s) }""")
    notes = " ".join(normfold.optimize(model, target="openvino:2026.3").report.notes)
    assert "onnxruntime before 1.23" in notes and "MNN" not in notes


@pytest.mark.parametrize(("codes", "opset"), [(np.int8, 17), (np.uint8, 23)])
def test_signed_activations_keep_the_opset_at_which_onnxruntime_loads_them(codes, opset):
    text = """(float[n,8] x) => (float[8,n] y) { q = Mul(x, x) v = ReduceMean<axes=[-1]>(q)
        e = Add(v, eps) s = Sqrt(e) d = Div(x, s) c = QuantizeLinear(d, step, zero)
        f = DequantizeLinear(c, step, zero) t = Transpose(f) y = Tanh(t) }"""
    model = graph(text, eps=1e-5, step=0.05, zero=codes(3))
    result = normfold.optimize(model, check=False).model
    assert traits_of(result).opset == opset
    onnxruntime.InferenceSession(result.SerializeToString())


@pytest.mark.parametrize(
    ("target", "alpha", "other", "is_fused"),
    [
        ("onnxruntime", 1 / 6, "x", True),
        ("openvino:2024.6", 1 / 6, "x", True),
        ("tensorrt", 1 / 6, "x", False),
        ("onnxruntime", 0.2, "x", False),
        ("onnxruntime", 1 / 6, "z", False),
    ],
)
def test_hard_sigmoid_times_its_input_is_a_hard_swish(target, alpha, other, is_fused):
    text = f"""(float[n] x, float[n] z) => (float[n] y) {{
        g = HardSigmoid<alpha={alpha}>(x) y = Mul({other}, g) }}"""
    result = normfold.optimize(graph(text, opset=13), target=target, strict=True)
    assert (op_types(result.model) == ["HardSwish"]) == is_fused


@pytest.mark.parametrize(
    ("target", "axis", "is_left"),
    [("openvino:2026.3", 1, True), ("openvino:2026.3", 3, False), ("onnxruntime", 1, False)],
)
def test_norm_that_would_need_transposes_stays_for_openvino(target, axis, is_left):
    result = rewritten(lambda g: standardize(g, g.input(2, 16, 5, 7), (axis,)), target=target)
    assert ("Sqrt" in op_types(result.model)) == ("no-faster-form" in reasons(result)) == is_left


def names_axes(model):
    node = model.graph.node[-1]
    return any(node.input[3:]) if node.op_type == "Pad" else "axes" in str(node.attribute)


WITH_AXES = [
    '<int64[4] p = {1, 2, 3, 0}, int64[2] a = {3, -2}> { y = Pad(x, p, "", a) }',
    """<int64[1] a = {-1}, float v = {2}> { s = Shape<start=2>(x) y = Pad(x, s, v, a) }""",
    '<float[2] s = {2, 3}> { y = Resize<axes=[2, 3], mode="linear">(x, "", s) }',
    '<int64[2] s = {7, 9}> { y = Resize<axes=[3, 2], mode="linear">(x, "", "", s) }',
    """<int64[2] s = {7, 9}, float[4] r = {0.1, 0.2, 0.9, 0.6}> { y = Resize<axes=[2, 3],
    coordinate_transformation_mode="tf_crop_and_resize">(x, r, "", s) }""",
]


@pytest.mark.parametrize("target", ["openvino:2024.6", "tensorrt:8.6"])
@pytest.mark.parametrize("shape", ["1,3,4,5", "n,3,h,w"])
@pytest.mark.parametrize("body", WITH_AXES)
def test_pad_and_resize_lose_their_axes_where_they_must(body, shape, target):
    model = parse(f"g (float[{shape}] x) => (float[a,b,c,d] y) {body}", opset=18)
    assert normfold.optimize(model, target="openvino:2026.1").model == model
    result = normfold.optimize(model, target=target, strict=True).model
    assert names_axes(model) and not names_axes(result)
    x = np.random.default_rng(0).standard_normal((1, 3, 4, 5), np.float32)
    np.testing.assert_array_equal(run(result, x=x), run(model, x=x))


def test_pad_whose_axes_are_an_input_is_refused():
    text = 'g (float[2,2] x, int64[2] p, int64[1] a) => (float[h,w] y) { y = Pad(x, p, "", a) }'
    with pytest.raises(normfold.InputError, match="Pad with `axes`"):
        normfold.optimize(parse(text, opset=18), target="openvino:2024.6", check=False)


@pytest.mark.parametrize(
    ("channels", "size", "dtype", "target", "is_left"),
    [
        (8, "H", np.float32, "onnxruntime", True),
        (8, 32, np.float32, "onnxruntime", True),
        (16, 32, np.float32, "onnxruntime", False),
        (8, 8, np.float32, "onnxruntime", False),
        (8, 32, np.float16, "onnxruntime", False),
        (8, 32, np.float32, "generic", False),
    ],
)
def test_norm_of_few_channels_stays_on_an_image(channels, size, dtype, target, is_left):
    def build(g):
        return standardize(g, g.conv(g.input(1, 3, size, size), 3, channels), (1,))

    result = rewritten(build, dtype=dtype, target=target)
    assert ("Sqrt" in op_types(result.model)) == ("no-faster-form" in reasons(result)) == is_left
