"""--precision scales what would overflow, changes nothing in float32, and converts the rest."""

import numpy as np
import onnx
import pytest

import normfold
from normfold.runners import stepwise
from normfold.runners.runtime import Runtime
from tests.cases import REGISTRY, judge
from tests.cases.lowering import first_output, lowered, snr
from tests.helpers import DEMO, decoder, graph, noise, op_types, run
from tools import lossy_pairs

LOUD = 3e4
X = {"x": noise(6, 32, seed=9)}
NORMS = {
    "layer": "{1} = LayerNormalization({0}, G, B)",
    "rms": "{1}q = Mul({0}, {0}) {1}v = ReduceMean<axes=[-1]>({1}q) {1}e = Add({1}v, eps) "
    "{1}s = Sqrt({1}e) {1}d = Div({0}, {1}s) {1} = Mul({1}d, G)",
    "rsqrt": "{1}q = Pow({0}, two) {1}v = ReduceMean<axes=[-1]>({1}q) {1}e = Add({1}v, eps) "
    "{1}s = Sqrt({1}e) {1}r = Reciprocal({1}s) {1}d = Mul({0}, {1}r) {1} = Mul({1}d, G)",
    "l2": "{1}n = ReduceL2<axes=[-1]>({0}) {1}c = Max({1}n, eps) {1} = Div({0}, {1}c)",
}


def dense(body, outputs="float[n,32] y", loud=LOUD, **more):
    weights = {name: noise(32, 32, seed=seed) / 4 for seed, name in enumerate("ACVW")}
    weights |= {"A": weights["A"] * loud, "W": weights["W"] * loud, "b": noise(32) * loud / 4}
    weights |= {"G": 1 + noise(32) / 5, "B": noise(32) / 5, "eps": 1e-5 * loud, "two": 2.0}
    used = {name: value for name, value in (weights | more).items() if name in body}
    return graph(f"(float[n,32] x) => ({outputs}) {{ {body} }}", **used)


def pre_norm(norm="layer", tail="", **options):
    inner, last = NORMS[norm].format("s", "n"), NORMS[norm].format("t", "o")
    block = "h = MatMul(n, V) r = Relu(h) w = Gemm(r, W, b) t = Add(s, w)"
    return dense(f"s = MatMul(x, A) {inner} {block} {last} y = MatMul(o, C) {tail}", **options)


def assert_mended(model, feeds=X, **options):
    expected = first_output(model, feeds)
    assert snr(expected, first_output(lowered(model), feeds)) < 20
    safe = normfold.optimize(model, precision="float16-safe", strict=True, **options).model
    half = normfold.optimize(model, precision="float16", strict=True, **options).model
    assert judge.validity_errors(safe) == judge.validity_errors(half) == []
    assert snr(expected, first_output(safe, feeds)) > 100
    assert snr(expected, first_output(lowered(safe), feeds)) > 45
    assert snr(expected, first_output(lowered(half, everything=False), feeds)) > 45
    assert (half.graph.input, half.graph.output) == (model.graph.input, model.graph.output)
    return safe, half


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("options", [{}, {"skip": "fuse"}, {"target": "tensorrt:8.5"}], ids=str)
def test_pre_norm_stream(norm, options):
    assert_mended(pre_norm(norm), **options)


def test_post_norm_stream_takes_no_further_op():
    body = """p = MatMul(x, V) n = LayerNormalization(p, loud, b) h = MatMul(n, C) t = Add(n, h)
        y = LayerNormalization(t, G, B)"""
    model = dense(body, loud=LOUD)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(32, LOUD, "f4"), "loud"))
    assert op_types(assert_mended(model, skip="branches")[0]) == op_types(model)


def test_stream_that_is_also_an_output_is_named_and_keeps_its_values():
    model = pre_norm(outputs="float[n,32] y, float[n,32] t")
    safe, half = assert_mended(model)
    assert snr(run(model, **X)[1], run(safe, **X)[1]) > 100
    assert snr(run(model, **X)[1], run(lowered(half, everything=False), **X)[1]) > 45
    notes = normfold.optimize(model, precision="float16-safe").report.notes
    assert any("'t' still passes" in note for note in notes)


def test_tied_table_is_stored_once():
    body = """e = Gather(T, ids) n = LayerNormalization(e, G, B) w = MatMul(n, W) t = Add(e, w)
        o = LayerNormalization(t, G, B) head = Transpose(T) y = MatMul(o, head)"""
    weights = {"T": noise(600, 32) * 30, "W": noise(32, 32) * 1e4, "G": np.ones(32), "B": noise(32)}
    model = graph(f"(int64[b,t] ids) => (float[b,t,600] y) {{ {body} }}", **weights)
    safe, half = assert_mended(model, {"ids": np.arange(12).reshape(2, 6)})
    assert safe.ByteSize() < 1.05 * model.ByteSize() and half.ByteSize() < 0.55 * model.ByteSize()


def test_quantized_writer_is_scaled_through_its_steps():
    body = "A = DequantizeLinear(codes, step) s = MatMul(x, A) y = LayerNormalization(s, G, B)"
    codes = (noise(32, 32) * 30).astype(np.int8)
    text = f"(float[n,32] x) => (float[n,32] y) {{ {body} }}"
    model = graph(text, codes=codes, step=300.0, G=np.ones(32), B=noise(32))
    assert op_types(assert_mended(model)[0]) == op_types(model)


def test_reader_that_is_no_norm_gets_true_values():
    body = """s = MatMul(x, A) n = LayerNormalization(s, G, B) f = Div(s, far) u = Sin(f)
        y = Add(n, u)"""
    assert_mended(dense(body, far=1e5))


def test_value_that_a_nonlinear_op_needs_stays_in_float32():
    model = dense("s = MatMul(x, A) a = Abs(s) y = Log(a)")
    report = normfold.optimize(model, precision="float16-safe").report
    assert ("a", "cannot be scaled") in [(risk.tensor, risk.action) for risk in report.float16]
    result = normfold.optimize(model, precision="float16", strict=True)
    assert any("stays in float32" in risk.action for risk in result.report.float16)
    assert np.isfinite(run(lowered(result.model, everything=False), **X)[0]).all()


def test_quiet_model_is_not_scaled():
    model = pre_norm(loud=1.0)
    assert (
        normfold.optimize(model, precision="float16-safe").model == normfold.optimize(model).model
    )


def test_weight_that_the_caller_may_replace_is_not_scaled():
    model = pre_norm()
    model.graph.input.append(onnx.helper.make_tensor_value_info("A", 1, [32, 32]))
    feeds = X | {"A": noise(32, 32, seed=5) * LOUD}
    safe = normfold.optimize(model, precision="float16-safe").model
    assert snr(first_output(model, feeds), first_output(safe, feeds)) > 100


def test_fill_fits_and_positions_stay_in_float32():
    model = decoder(window=4096)
    result = normfold.optimize(model, precision="float16", strict=True)
    assert {"mask fill", "id, position or phase"} == {risk.kind for risk in result.report.float16}
    feeds = {"ids": np.arange(2500)[None] % 500, "mask": np.ones((1, 2500), np.int64)}
    half = lowered(result.model, everything=False)
    assert snr(first_output(model, feeds), first_output(half, feeds)) > 45


def test_large_number_that_is_no_mask_fill_stays():
    model = dense("h = MatMul(x, V) k = Less(h, two) y = Where(k, h, low)", low=-1e9)
    assert run(normfold.optimize(model, precision="float16").model, **X)[0].min() == -1e9


@pytest.mark.parametrize(("rows", "loud"), [(5000, 1), (8000, 3000)], ids=["special", "ordinary"])
def test_peak_at_one_id_is_found(rows, loud):
    table = noise(rows, 32)
    table[loud] *= 1e4
    body = "e = Gather(T, ids) s = MatMul(e, W) y = LayerNormalization(s, G, B)"
    weights = {"T": table, "W": noise(32, 32), "G": np.ones(32), "B": noise(32)}
    model = graph(f"(int64[1,4] ids) => (float[1,4,32] y) {{ {body} }}", **weights)
    assert_mended(model, {"ids": np.array([[700, 800, 900, loud]])})


def test_float16_file_that_overflows_is_mended_on_request(tmp_path):
    model = pre_norm("rms", loud=1e4)
    onnx.save(model, tmp_path / "a.onnx")
    lossy_pairs.float16(tmp_path / "a.onnx", tmp_path / "b.onnx", {})
    result = normfold.optimize(tmp_path / "b.onnx", precision="float16-safe", strict=True)
    mended = lowered(result.model, everything=False)
    assert snr(first_output(model, X), first_output(mended, X)) > 45
    assert normfold.optimize(result.model).model == result.model


def test_converted_model_passes_the_lossy_gate_against_the_original():
    half = normfold.optimize(pre_norm(), precision="float16").model
    assert normfold.check(pre_norm(), half, lossy=True)


def test_inspect_says_what_overflows_and_what_would_be_done():
    report = normfold.inspect(pre_norm("rms"))
    actions = {risk.kind: risk.action for risk in report.float16}
    assert actions["squares"] == "fused into its norm" and "scaled by" in actions["stream"]
    assert any("not safe in float16" in note for note in report.notes)
    assert any("Nothing in it passed" in note for note in normfold.inspect(DEMO).notes)


@pytest.mark.parametrize("name", [name for name in REGISTRY if "overflow" not in name][::3])
def test_case_converts(name):
    result = normfold.optimize(REGISTRY[name]().model, precision="float16")
    assert result.report.verdict != "differ" and judge.validity_errors(result.model) == []


@pytest.mark.parametrize(
    "body",
    [
        "s = MatMul(x, A) m = Add(s, mask) p = Softmax(m) y = MatMul(p, V)",
        "s = MatMul(x, V) m = Add(s, mask) d = Div(m, far) p = Softmax(d) y = MatMul(p, V)",
        "q = Sigmoid(x) m = Mul(q, cold) p = Softmax(m) y = MatMul(p, V)",
        "m = Add(x, mask) k = Less(m, cold) f = Where(k, x, m) p = Softmax(f) y = MatMul(p, V)",
    ],
    ids=["loud scores", "scaled afterwards", "temperature", "compared"],
)
def test_large_constant_whose_size_matters_stays(body):
    model = dense(body, mask=np.resize([0, -1e9], 32), far=1e4, cold=-1e5)
    safe = normfold.optimize(model, precision="float16-safe", check=False).model
    assert snr(first_output(model, X), first_output(safe, X)) > 100


@pytest.mark.parametrize(
    "stream",
    [
        "s = MatMul(x, A) t = Gemm(x, W, s)",
        't = Einsum<equation="ni,ij->nj">(x, A)',
        "s = MatMul(x, A) k = Constant<value_float=1e5>() t = Add(s, k)",
        "t = MatMul(x, A) dead = Relu(t) deader = Add(dead, B)",
    ],
)
def test_other_writers_of_a_stream(stream):
    assert_mended(dense(f"{stream} y = LayerNormalization(t, G, B)"))


def test_norm_with_a_computed_gain():
    assert_mended(dense("t = MatMul(x, A) g = Tanh(x) y = LayerNormalization(t, g)"))


def test_other_fill_before_a_last_softmax_is_no_difference():
    text = "(float[n,2] x) => (float[n,2] y) { m = Add(x, mask) y = Softmax(m) }"
    result = normfold.optimize(graph(text, mask=[0, -3e38]), precision="float16-safe")
    assert result.report.verdict != "differ"


def test_large_model_is_measured_a_few_weights_at_a_time(monkeypatch):
    model, held = pre_norm(), []
    expected = normfold.optimize(model, precision="float16", check=False).model
    opening = Runtime.session

    def session(runtime, stored, provider, **options):
        held.append(sum(tensor.dims == [32, 32] for tensor in stored.proto.graph.initializer))
        return opening(runtime, stored, provider, **options)

    monkeypatch.setattr(stepwise, "WEIGHTS_PER_STRETCH", 4096)
    monkeypatch.setattr(Runtime, "session", session)
    assert normfold.optimize(model, precision="float16", check=False).model == expected
    assert max(held) == 1


def merged_decoder(second="m = Mul(x, two)"):
    """Both branches have the same layers, names and weights, as with and without a cache."""
    layers = """s = MatMul(m, A) n = LayerNormalization(s, G, B) w = MatMul(n, W) t = Add(s, w)
        o = LayerNormalization(t, G, B) size = Shape(o)"""
    body = f"""y, k = If(cached) <
        then_branch = a () => (float[n,256] o, int64[2] size) {{ m = Relu(x) {layers} }},
        else_branch = b () => (float[n,256] o, int64[2] size) {{ {second} {layers} }}>"""
    weights = {"A": noise(256, 256) * 4e3, "W": noise(256, 256, seed=1) * 4e3, "two": 8.0}
    weights |= {"G": 1 + noise(256) / 5, "B": noise(256) / 5, "far": np.array([10**6])}
    used = {name: value for name, value in weights.items() if name in body}
    ports = "(float[n,256] x, bool cached) => (float[n,256] y, int64[2] k)"
    return graph(f"{ports} {{ {body} }}", **used)


@pytest.mark.parametrize("cached", [True, False])
def test_both_branches_of_an_if_are_mended_and_share_their_weights(cached):
    model = merged_decoder()
    safe, half = assert_mended(model, {"x": noise(6, 256), "cached": np.array(cached)})
    assert [node.op_type for node in safe.graph.node] == ["If"]
    assert sorted(op_types(safe)) == sorted(op_types(model))
    assert safe.ByteSize() < 1.02 * model.ByteSize() and half.ByteSize() < 0.52 * model.ByteSize()


def test_branch_that_never_runs_stays_in_float32():
    model = merged_decoder("m = Gather(x, far)")
    feeds = {"x": noise(6, 256), "cached": np.array(True)}
    result = normfold.optimize(model, precision="float16", inputs=feeds, check=False)
    assert any("could not be measured" in risk.action for risk in result.report.float16)
    (fork,) = (node for node in result.model.graph.node if node.op_type == "If")
    casts = {a.name: sum(n.op_type == "Cast" for n in a.g.node) for a in fork.attribute}
    assert casts["then_branch"] and not casts["else_branch"]
    assert snr(first_output(model, feeds), first_output(result.model, feeds)) > 45


@pytest.mark.parametrize(
    ("op", "affine"),
    [("SkipLayerNormalization", "G, B, b"), ("SkipSimplifiedLayerNormalization", "G, b")],
)
def test_stream_through_onnxruntime_skip_norms(op, affine):
    model = dense(f"""a = MatMul(x, A) w = MatMul(x, W)
        n, , , s = com.microsoft.{op}(a, w, {affine})
        v = MatMul(n, V) y = com.microsoft.{op}<epsilon=1e8>(v, s, {affine})""")
    model.opset_import.add(domain="com.microsoft", version=1)
    result = normfold.optimize(model, precision="float16-safe", strict=True)
    assert op_types(result.model) == op_types(model)
    assert snr(first_output(model, X), first_output(result.model, X)) > 100
    stream = next(node for node in result.model.graph.node if node.op_type == op).output[3]
    result.model.graph.output.add(name=stream)
    assert np.abs(run(result.model, **X)[1]).max() < 65504 / 16


@pytest.mark.parametrize("first", [True, False])
def test_two_ifs_are_measured_along_mixed_paths(first):
    def choice(result, condition, source, one, two):
        return f"""{result} = If({condition}) <
            then_branch = a () => (float[n,32] p) {{ p = MatMul({source}, {one}) }},
            else_branch = b () => (float[n,32] q) {{ q = MatMul({source}, {two}) }}>"""

    body = f"""{choice("h", "c", "x", "A", "V")} other = Not(c)
        {choice("s", "other", "h", "V", "A")}
        y = LayerNormalization(s, G)"""
    weights = {"A": noise(32, 32) * 50, "V": noise(32, 32, seed=1) / 4, "G": np.ones(32)}
    model = graph(f"(float[n,32] x, bool c) => (float[n,32] y) {{ {body} }}", **weights)
    feeds = X | {"c": np.array(first)}
    half = lowered(normfold.optimize(model, precision="float16").model, everything=False)
    assert snr(first_output(model, feeds), first_output(half, feeds)) > 45


def test_if_with_an_optional_output_stays():
    branch = "() => (optional(float[n,32]) o{0}) {{ h{0} = MatMul(x, V) o{0} = Optional(h{0}) }}"
    text = f"""(float[n,32] x, bool c) => (float[n,32] y) {{
        o = If(c) <then_branch = a {branch.format(1)}, else_branch = b {branch.format(2)}>
        y = OptionalGetElement(o) }}"""
    result = normfold.optimize(graph(text, V=noise(32, 32)), precision="float16", check=False)
    assert run(result.model, c=np.array(True), **X)[0].shape == (6, 32)
