"""What --precision float16 converts, and what it leaves, judged with real rounding."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import normfold
from tests.cases import judge
from tests.cases.lowering import first_output, lowered, snr
from tests.helpers import decoder, graph, initializer, noise, op_types, parse, run

HALF = onnx.TensorProto.FLOAT16
W, V = noise(16, 16) / 4, noise(16, 16, seed=1) / 4


def converted(model, **options):
    result = normfold.optimize(model, precision="float16", **options)
    assert judge.validity_errors(result.model) == []
    return result


def kept_db(model, result, **feeds):
    rounded = lowered(result.model, everything=False)
    return snr(first_output(model, feeds), first_output(rounded, feeds))


def halves(model):
    """The op types of the nodes whose results are float16."""
    inferred = onnx.shape_inference.infer_shapes(model).graph
    graphs = [inferred, *(a.g for n in judge.walk(inferred.node) for a in n.attribute if a.g.node)]
    infos = (info for own in graphs for info in (*own.value_info, *own.output))
    names = {info.name for info in infos if info.type.tensor_type.elem_type == HALF}
    return [n.op_type for n in judge.walk(inferred.node) if names.intersection(n.output)]


def kinds(result):
    return {risk.kind for risk in result.report.float16}


def between_layers(middle, ports="float[n,16] x", **weights):
    """`middle` makes m of h."""
    body = f"g = MatMul(x, W) a = Tanh(g) h = MatMul(a, V) {middle} y = MatMul(m, W)"
    return graph(f"({ports}) => (float[n,16] y) {{ {body} }}", W=W, V=V, **weights)


@pytest.mark.parametrize(
    ("middle", "kind"),
    [
        ("k = Mul(h, a) m = Floor(k)", "id, position or phase"),
        ("k = Mul(h, a) m = Sin(k)", "id, position or phase"),
        ("k = Add(h, far) c = Greater(k, far) m = Where(c, h, a)", "id, position or phase"),
        ("k = Mul(h, h) e = Add(k, tiny) m = Log(e)", "power, root or divisor"),
        ("k = Abs(h) e = Add(k, far) m = Div(a, e)", "power, root or divisor"),
        ("k = ReduceSum(h, first) m = Add(h, k)", "sum over an open axis"),
        ("k = CumSum(h, zero) m = Relu(k)", "sum over an open axis"),
        ("k = Exp(h) m = Mul(k, a)", "exponential"),
    ],
)
def test_place_that_is_not_shown_safe_stays_and_inspect_names_it(middle, kind):
    model = between_layers(middle, far=300.0, tiny=1e-9, first=[0], zero=0)
    result = converted(model)
    wide = next(node.op_type for node in model.graph.node if node.output[0] == "k")
    assert wide not in halves(result.model) and halves(result.model).count("MatMul") >= 2
    report = normfold.inspect(model)
    assert ("k", kind) in [(risk.tensor, risk.kind) for risk in report.float16]
    assert any("may overflow or lose resolution" in note for note in report.notes)


@pytest.mark.parametrize(
    "middle",
    [
        "c = Greater(h, none) m = Where(c, h, a)",
        "k = ReduceSum(h, last) m = Add(h, k)",
        "k = ReduceMean<axes=[0]>(h) m = Sub(h, k)",
        "k = Tanh(h) m = Mul(k, k)",
        "k = Pow(h, three) e = Add(k, h) t = Tanh(e) m = Mul(t, h)",
        "t = Transpose(h) s = MatMul(h, t) p = Softmax(s) m = MatMul(p, a)",
    ],
)
def test_near_miss_has_casts_only_at_its_ends(middle):
    model = between_layers(middle, none=0.0, three=3.0, last=[1])
    result = converted(model, strict=True)
    assert op_types(result.model).count("Cast") == 2 and not result.report.float16
    assert kept_db(model, result, x=noise(40, 16)) > 45


def test_class_ids_beside_scores_stay_exact():
    body = """c = MatMul(x, T) v, i = TopK(c, one) p = Sigmoid(v) id = Cast<to=1>(i)
        y = Concat<axis=1>(p, id)"""
    model = graph(f"(float[n,16] x) => (float[n,2] y) {{ {body} }}", T=noise(16, 5000), one=[1])
    rounded, feeds = lowered(converted(model).model, everything=False), {"x": noise(200, 16)}
    ids, same = (first_output(item, feeds)[:, 1] for item in (model, rounded))
    assert ids.max() > 4096 and (ids == same).mean() > 0.97


def test_boxes_get_their_pixels_in_float32():
    body = "t = MatMul(x, W) a = Add(t, anchors) b = Sub(anchors, t) y = Concat<axis=1>(a, b)"
    model = graph(f"(float[n,16] x) => (float[n,32] y) {{ {body} }}", W=W, anchors=1900 + W[0])
    feeds = {"x": noise(9, 16)}
    got = first_output(lowered(converted(model).model, everything=False), feeds)
    assert np.abs(got - first_output(model, feeds)).max() < 0.01


def test_grid_of_a_wide_frame_is_made_in_float32():
    body = """t = MatMul(x, W) theta = Reshape(t, shape) nudge = Mul(theta, small)
        whole = Add(nudge, eye) grid = MatMul(base, whole)
        y = GridSample<align_corners=1>(image, grid)"""
    base = np.stack([np.linspace(-1, 1, 1920), np.zeros(1920), np.ones(1920)], 1)[None, None]
    ports = "(float[1,16] x, float[1,1,1,1920] image) => (float[1,1,1,1920] y)"
    numbers = {"shape": [3, 2], "small": 1e-3, "eye": np.eye(3, 2), "base": base}
    model = graph(f"{ports} {{ {body} }}", W=W[:, :6], **numbers)
    assert kept_db(model, converted(model), x=noise(1, 16), image=noise(1, 1, 1, 1920)) > 45


def test_sum_of_squares_in_a_response_norm_is_named():
    body = """h = Conv(x, K) r = Relu(h) size = ReduceL2<axes=[2,3]>(r)
        mean = ReduceMean<axes=[1]>(size) e = Add(mean, eps) share = Div(size, e)
        m = Mul(r, share) y = Conv(m, K)"""
    ports = "(float[1,16,h,w] x) => (float[1,16,h,w] y)"
    model = graph(f"{ports} {{ {body} }}", K=W[..., None, None], eps=1e-6)
    assert "size" in [risk.tensor for risk in normfold.inspect(model).float16]
    assert kept_db(model, converted(model), x=noise(1, 16, 200, 200) * 5) > 45


@pytest.mark.parametrize("loudness", [1e-4, 1, 3e4])
def test_spectrum_of_any_loudness(loudness):
    angles = np.outer(np.arange(256), np.arange(1, 17)) * 2 * np.pi / 256
    body = """re = MatMul(x, C) im = MatMul(x, S) a = Mul(re, re) b = Mul(im, im) p = Add(a, b)
        bands = MatMul(p, M) e = Add(bands, eps) level = Log(e) y = MatMul(level, W)"""
    weights = {"C": np.cos(angles), "S": np.sin(angles), "M": np.abs(V), "eps": 1e-12, "W": W}
    model = graph(f"(float[n,256] x) => (float[n,16] y) {{ {body} }}", **weights)
    result, tone = converted(model), np.sin(np.arange(256, dtype="f4") / 7)[None]
    assert halves(result.model).count("MatMul") == 1
    assert kept_db(model, result, x=tone * np.float32(loudness)) > 50


@pytest.mark.parametrize("is_folded", [False, True])
@pytest.mark.parametrize(
    ("mean", "deviation", "is_telling"),
    [(2.5e5, 1e5, True), (48.85, 0.03, True), (0.5, 0.25, False)],
)
def test_scaler_tells_what_inputs_to_expect(mean, deviation, is_telling, is_folded):
    body = "c = Sub(x, M) z = Div(c, S) h = Gemm(z, W) r = Tanh(h) y = Gemm(r, V)"
    numbers = {"M": np.full(16, mean, "f4"), "S": np.full(16, deviation, "f4"), "W": W}
    if is_folded:
        body = "h = Gemm(x, W, b) r = Tanh(h) y = Gemm(r, V)"
        numbers = {"W": W / deviation, "b": -mean / deviation * W.sum(0)}
    model = graph(f"(float[n,16] x) => (float[n,16] y) {{ {body} }}", V=V, **numbers)
    result = converted(model)
    assert ("raw input" in kinds(result)) == is_telling
    assert halves(result.model).count("Gemm") == (1 if is_telling and is_folded else 2)
    assert kept_db(model, result, x=np.float32(mean + deviation * noise(8, 16))) > 45


def test_input_that_goes_on_to_an_output_keeps_its_digits():
    body = """h = MatMul(u, W) step = Tanh(h) y = Add(x, step) z = MatMul(y, V)"""
    ports = "(float[n,16] x, float[n,16] u) => (float[n,16] y, float[n,16] z)"
    model = graph(f"{ports} {{ {body} }}", W=W, V=V)
    assert kept_db(model, converted(model), x=1013 + noise(4, 16), u=noise(4, 16)) > 100


def test_float_mask_may_hold_the_lowest_float():
    middle = "t = Transpose(h) s = MatMul(h, t) k = Add(s, mask) p = Softmax(k) m = MatMul(p, a)"
    model = between_layers(middle, "float[n,16] x, float[n,n] mask")
    mask = np.where(np.tri(6, k=-1), 0, np.finfo("f4").min).astype("f4")
    assert kept_db(model, converted(model), x=noise(6, 16), mask=mask) > 45


def test_ids_that_come_as_floats_read_their_own_rows():
    body = "i = Cast<to=7>(x) e = Gather(T, i) y = MatMul(e, W)"
    model = graph(f"(float[n] x) => (float[n,16] y) {{ {body} }}", T=noise(9000, 16), W=W)
    for options in ({}, {"float16_io": True}):
        assert kept_db(model, converted(model, **options), x=np.float32([7, 4099, 8195])) > 45


def test_labels_of_one_axis_and_their_table():
    body = "e = Gather(T, label) s = Add(x, e) y = MatMul(s, W)"
    ports = "(float[n,16] x, int64[n] label) => (float[n,16] y)"
    model = graph(f"{ports} {{ {body} }}", T=noise(1000, 16), W=W)
    assert converted(model, strict=True).model.ByteSize() < 0.52 * model.ByteSize()


def test_table_that_is_only_looked_up_keeps_its_numbers():
    body = "h = MatMul(x, W) i = ArgMax<axis=1, keepdims=0>(h) y = Gather(T, i)"
    model = graph(f"(float[n,16] x) => (float[n,8] y) {{ {body} }}", T=noise(16, 8), W=W)
    assert "Gather" not in halves(converted(model).model)


def test_converting_again_changes_nothing():
    once = converted(between_layers("r = Relu(h) e = Add(r, tiny) m = Log(e)", tiny=1e-9)).model
    assert converted(once).model == once


def test_local_functions_are_converted_and_judged():
    model = parse("""g (float[n,16] x) => (float[n,16] y) { h = local.B(x, W) y = local.B(h, W) }
        <domain: "local", opset_import: ["": 17]>
        B (a, w) => (o) { p = MatMul(a, w) o = Relu(p) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(W, "W"))
    assert halves(converted(model, strict=True).model).count("MatMul") == 2


def test_unread_states_with_declared_types():
    text = "(float[t,1,16] x) => (float[t,1,1,8] y) { y, h, c = LSTM<hidden_size=8>(x, A, R) }"
    model = graph(text, A=noise(1, 32, 16) / 4, R=noise(1, 32, 8) / 4)
    result = converted(onnx.shape_inference.infer_shapes(model), strict=True)
    assert "LSTM" in halves(result.model)


def test_empty_roi_of_a_resize_stays_float32():
    body = "h = Conv(x, K) r = Resize(h, roi, scales) y = Conv(r, K)"
    numbers = {"K": W[..., None, None], "roi": np.zeros(0), "scales": [1.0, 1, 2, 2]}
    model = graph(f"(float[1,16,4,4] x) => (float[1,16,8,8] y) {{ {body} }}", **numbers)
    result = converted(model).model
    types = {tensor.name: tensor.data_type for tensor in result.graph.initializer}
    assert "Resize" in halves(result) and types["roi"] == onnx.TensorProto.FLOAT


@pytest.mark.parametrize(("perm", "is_hidden"), [("1,0,2", True), ("0,2,1", False)])
def test_transposed_batch_loads_in_onnxruntime(perm, is_hidden):
    body = f"h = MatMul(x, W) r = Reshape(h, s) t = Transpose<perm=[{perm}]>(r) y = MatMul(t, V)"
    model = graph(f"(float[n,16] x) => (float[a,b,16] y) {{ {body} }}", W=W, V=V, s=[-1, 16, 16])
    result = converted(model, inputs={"x": noise(32, 16)}, strict=True).model
    assert ("Unsqueeze" in op_types(result)) == is_hidden and op_types(result).count("Cast") == 2
    assert ort.InferenceSession(result.SerializeToString()).run(None, {"x": noise(32, 16)})


@pytest.mark.parametrize(("bias", "is_large"), [(32.015, True), (0.2501, False)])
def test_large_bias_is_rounded_along_with_its_weights(bias, is_large):
    """The inputs of the last layer are all near 1/2, so that its result is near 1."""
    body = "a = MatMul(x, V) h = Sigmoid(a) y = Gemm(h, U, b)"
    weight = np.float32((1 - bias) / 256 * (1 + noise(512, 1) / 100))
    weights = {"V": noise(16, 512) / 100, "U": weight, "b": [bias]}
    model = graph(f"(float[n,16] x) => (float[n,1] y) {{ {body} }}", **weights)
    result = converted(model)
    stored = onnx.numpy_helper.to_array(initializer(result.model, "U"))
    assert (stored != np.float16(weight)).any() == is_large
    assert kept_db(model, result, x=noise(20, 16)) > 50  # The bias alone would leave 36.


LOOPS = {
    "Loop": """y = Loop(trips, going, x) <body = b (int64 i, bool c, float[n,16] s)
        => (bool d, float[n,16] t) {{ d = Identity(c) {step} }}>""",
    "Scan": """y = Scan(x, steps) <num_scan_inputs = 1, body = b (float[n,16] s, float i)
        => (float[n,16] t) {{ {step} }}>""",
    "nested If": """y = If(flag) <else_branch = e () => (float[n,16] q) {{ q = Neg(x) }},
        then_branch = a () => (float[n,16] p) {{ p = If(going) <
            then_branch = b () => (float[n,16] t) {{ s = Identity(x) {step} }},
            else_branch = c () => (float[n,16] z) {{ z = Abs(x) }}> }}>""",
}


@pytest.mark.parametrize("owner", LOOPS)
def test_stream_in_a_body_is_scaled_and_converted(owner):
    step = "h = MatMul(s, A) k = LayerNormalization(h, G) u = MatMul(k, V) t = Add(s, u)"
    text = f"(float[n,16] x, bool flag) => (float[n,16] y) {{ {LOOPS[owner].format(step=step)} }}"
    numbers = {"trips": 3, "going": True, "steps": np.zeros(3), "G": np.ones(16)}
    model = graph(text, A=W * 1e5, V=V, **numbers)
    result = converted(model)
    assert result.report.verdict != "differ" and "stream" in kinds(result)
    assert halves(result.model).count("MatMul") == 2 and "Add" not in halves(result.model)
    assert kept_db(model, result, x=noise(5, 16), flag=np.array(True)) > 45


@pytest.mark.parametrize("name", ["Tanh", "a"])
def test_keep_float32_takes_an_op_or_a_node(name):
    result = converted(between_layers("m = Relu(h)"), keep_float32=name)
    assert "Tanh" not in halves(result.model) and "Relu" in halves(result.model)
    assert kinds(result) == {"kept"}


def test_flags_of_a_conversion_are_checked(cli, tmp_path):
    onnx.save(between_layers("m = Relu(h)"), path := tmp_path / "a.onnx")
    status, said = cli("optimize", path, "--precision", "float16", "--keep-float32", "Tanhh")
    assert status == 2 and "Did you mean 'Tanh'" in said
    status, said = cli("optimize", path, "--float16-io")
    assert status == 2 and "give --precision float16" in said


def test_float16_io_leaves_no_cast_at_a_cache():
    body = """k = MatMul(x, W) present = Concat<axis=0>(past, k) t = Transpose(present)
        s = MatMul(x, t) p = Softmax(s) y = MatMul(p, present)"""
    ports = "(float[n,16] x, float[t,16] past) => (float[n,16] y, float[u,16] present)"
    model = graph(f"{ports} {{ {body} }}", W=W)
    result = converted(model, float16_io=True, strict=True).model
    feeds = {"x": noise(2, 16), "past": noise(5, 16, seed=3)}
    outputs = run(result, **{name: np.float16(value) for name, value in feeds.items()})
    assert "Cast" not in op_types(result) and {array.dtype.name for array in outputs} == {"float16"}
    assert snr(first_output(model, feeds), outputs[0]) > 45


def test_float16_io_spares_an_output_with_ids():
    body = "h = MatMul(x, W) i = ArgMax<axis=1>(h) y = Cast<to=1>(i)"
    model = graph(f"(float[n,16] x) => (float[n,1] y) {{ {body} }}", W=W)
    result = converted(model, float16_io=True)
    (x,), (y,) = result.model.graph.input, result.model.graph.output
    assert (x.type.tensor_type.elem_type, y.type.tensor_type.elem_type) == (HALF, 1)
    assert any("In spite of --float16-io" in note for note in result.report.notes)


def test_decoder_has_no_cast_between_its_layers():
    result = converted(decoder(), strict=True)
    inner = [node for node in result.model.graph.node if node.op_type == "Cast"]
    assert {"scores", "masked", "a", "h"}.isdisjoint(node.input[0] for node in inner)


def test_features_beside_an_embedding_are_centred_first():
    body = """e = Gather(T, id) c = Concat<axis=1>(e, x) z = BatchNormalization(c, g, b, mean, var)
        h = MatMul(z, W) y = Tanh(h)"""
    mean, deviation = np.r_[np.zeros(14), 8e4, -122.4], np.r_[np.ones(14), 4e4, 0.05]
    numbers = {"g": np.ones(16), "b": np.zeros(16), "mean": mean, "var": deviation**2}
    ports = "(int64[n] id, float[n,2] x) => (float[n,16] y)"
    model = graph(f"{ports} {{ {body} }}", T=noise(50, 14), W=W, **numbers)
    x = np.float32(mean[14:] + deviation[14:] * noise(9, 2))
    for options in ({}, {"float16_io": True}):
        assert kept_db(model, converted(model, **options), id=np.arange(9), x=x) > 50


def test_sum_over_an_open_axis_stays_large_behind_a_layer():
    middle = "r = Relu(h) s = ReduceSum(r, first) k = MatMul(s, V) m = Relu(k)"
    model = between_layers(middle, first=[0])
    assert kept_db(model, converted(model), x=noise(400_000, 16)) > 45


def test_result_gets_its_units_in_float32():
    body = "h = MatMul(x, W) r = Tanh(h) c = Gemm(r, V) e = Mul(c, spread) y = Add(e, centre)"
    numbers = {"spread": np.full(16, 0.05), "centre": np.full(16, -122.33)}
    model = graph(f"(float[n,16] x) => (float[n,16] y) {{ {body} }}", W=W, V=V, **numbers)
    result, feeds = converted(model), {"x": noise(9, 16)}
    got = first_output(lowered(result.model, everything=False), feeds)
    assert "Gemm" in halves(result.model) and np.abs(got - first_output(model, feeds)).max() < 1e-3


def test_need_for_resolution_ends_at_a_residual_stream():
    block = "f{1} = MatMul(s{0}, V) a{1} = Tanh(f{1}) s{1} = Add(s{0}, a{1}) "
    blocks = "".join(block.format(at, at + 1) for at in range(4))
    body = f"h = MatMul(x, W) s0 = Tanh(h) {blocks} n = ReduceL2<axes=[1]>(s4) y = Div(s4, n)"
    model = graph(f"(float[n,16] x) => (float[n,16] y) {{ {body} }}", W=W, V=V)
    assert op_types(converted(model, check=False).model).count("Cast") == 2


def test_scatter_that_adds_stays():
    middle = 'm = ScatterND<reduction="add">(a, at, h)'
    model = between_layers(middle, "float[4,16] x", at=np.zeros((4, 1), np.int64))
    assert "ScatterND" not in halves(converted(model, strict=True).model)


def test_weights_that_ir_3_lists_as_inputs():
    model = parse("g (float[n,16] x, float[16,16] W) => (float[n,16] y) { y = MatMul(x, W) }", 8, 3)
    model.graph.initializer.append(onnx.numpy_helper.from_array(W, "W"))
    assert "MatMul" in halves(converted(model, strict=True).model)


def test_ops_of_onnxruntime_are_converted_too():
    model = between_layers("g2 = com.microsoft.BiasGelu(h, b) m = Relu(g2)", b=noise(16))
    model.opset_import.add(domain="com.microsoft", version=1)
    assert op_types(converted(model, strict=True).model).count("Cast") == 2


def test_length_that_follows_from_rounded_durations():
    body = """h = MatMul(x, W) e = Exp(h) w = Mul(e, slow) d = Ceil(w)
        all = ReduceSum<keepdims=0>(d) n = Cast<to=7>(all)
        i = Range(zero, n, one) f = Cast<to=1>(i) y = Sin(f)"""
    model = graph(f"(float[99,16] x) => (float[t] y) {{ {body} }}", W=W, slow=20.0, zero=0, one=1)
    result = converted(model)
    assert "MatMul" in halves(result.model)
    assert any("rounded durations" in note for note in result.report.notes)
    wrong = graph(f"(float[99,16] x) => (float[t] y) {{ {body} }}", W=W, slow=21.0, zero=0, one=1)
    assert normfold.check(wrong, result.model, lossy=True).verdict == "differ"


def test_noise_is_not_written(cli, tmp_path):
    """Each layer is as good as float16 allows, and their difference is all rounding."""
    body = "a = MatMul(x, W) b = MatMul(u, V) y = Sub(a, b)"
    model = graph(
        f"(float[n,16] x, float[n,16] u) => (float[n,16] y) {{ {body} }}", W=W, V=W + 1e-6
    )
    onnx.save(model, tmp_path / "a.onnx")
    np.savez(inputs := tmp_path / "x.npz", x=noise(9, 16), u=noise(9, 16))
    status, said = cli(
        "optimize", tmp_path / "a.onnx", "--precision", "float16", "--inputs", inputs
    )
    assert status == 3 and "it has only" in said and not (tmp_path / "a.opt.onnx").exists()
