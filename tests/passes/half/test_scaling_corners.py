"""--precision on models that one power of two for each stream does not mend."""

import numpy as np
import pytest

import normfold
from tests.cases.lowering import first_output, lowered, snr
from tests.helpers import decoder, graph, noise, op_types
from tests.passes.half.test_scaling import NORMS, X, assert_mended, dense


@pytest.mark.parametrize("norm", ["rms", "rsqrt"])
@pytest.mark.parametrize(("first_row", "is_evened"), [(1e7, True), (1e2, False)])
def test_rows_of_very_different_size_in_primitives(norm, first_row, is_evened):
    body = f"f = MatMul(x, V) s = Mul(f, rows) {NORMS[norm].format('s', 'y')}"
    rows = np.array([first_row, 1, 1, 1, 1, 0])[:, None] / 50
    model = dense(body, rows=rows, eps=1e-6)
    safe = normfold.optimize(model, precision="float16-safe", target="rknn", inputs=X).model
    assert ("ReduceMax" in op_types(safe)) == is_evened
    assert snr(first_output(model, X), first_output(safe, X)) > 100
    assert snr(first_output(model, X), first_output(lowered(safe), X)) > 45


@pytest.mark.parametrize(
    ("bound", "size", "stays"), [(65504, 3e4, False), (65504, 1, True), (6e3, 3e4, True)]
)
def test_clamp_against_overflow_gives_way_to_scaling(bound, size, stays):
    text = """(float16[n,32] x) => (float16[n,32] y) {
        s = MatMul(x, A) low = Neg(high) c = Clip(s, low, high) y = LayerNormalization(c, G) }"""
    weights = {"A": noise(32, 32) * size / 4, "G": np.ones(32), "high": np.array(bound)}
    model = graph(text, **{name: value.astype(np.float16) for name, value in weights.items()})
    assert normfold.optimize(model).model == model
    result = normfold.optimize(model, precision="float16-safe", strict=True)
    assert ("Clip" in op_types(result.model)) == stays
    assert any("clamps" in note for note in result.report.notes) != stays


def test_stream_that_underflows_is_scaled_up():
    model = dense("s = MatMul(x, A) y = LayerNormalization<epsilon=1e-20>(s, G, B)", loud=2e-8)
    assert_mended(model)
    assert any("not safe in float16" in note for note in normfold.inspect(model).notes)


def test_square_that_is_an_activation():
    body = """h = MatMul(x, A) r = Relu(h) q = Mul(r, r) s = MatMul(q, V)
        y = LayerNormalization(s, G)"""
    assert_mended(dense(body, loud=500.0))


def test_dynamic_quantizer_passes_its_factor_to_its_step():
    body = """s = MatMul(x, A) q, step, zero = DynamicQuantizeLinear(s)
        p = MatMulInteger(q, codes, zero)
        f = Cast<to=1>(p) k = Mul(step, two) t = Mul(f, k) y = LayerNormalization(t, G)"""
    model = dense(body, codes=np.eye(32, dtype=np.uint8))
    safe = normfold.optimize(model, precision="float16-safe", strict=True).model
    assert snr(first_output(model, X), first_output(safe, X)) > 100
    assert snr(first_output(model, X), first_output(lowered(safe), X)) > 30


def test_angles_of_a_timestep_stay_in_float32():
    text = "(float[1] t) => (float[32] y) { a = Mul(t, rates) s = Sin(a) y = MatMul(s, V) }"
    model = graph(text, rates=np.exp(-np.arange(32) / 4), V=noise(32, 32))
    half = lowered(normfold.optimize(model, precision="float16").model, everything=False)
    late = {"t": np.float32([981.3])}
    assert snr(first_output(model, late), first_output(half, late)) > 55


def test_positions_stay_in_float32_behind_rates_that_are_expanded():
    body = """size = Shape<end=1>(at) shape = Concat<axis=0>(size, ones) wide = Expand(rates, shape)
        f = Cast<to=1>(at) a = MatMul(wide, f) s = Sin(a) y = MatMul(V, s)"""
    text = f"(int64[b,1,t] at) => (float[b,32,t] y) {{ {body} }}"
    model = graph(text, rates=np.exp(-np.arange(32) / 4)[:, None], ones=[1, 1], V=noise(32, 32))
    half = lowered(normfold.optimize(model, precision="float16").model, everything=False)
    late = {"at": np.arange(3000, 3008)[None, None]}
    assert snr(first_output(model, late), first_output(half, late)) > 55


def test_headroom_that_underflow_forbids_is_stated():
    body = "a = MatMul(x, A) f = MatMul(x, V) s = Add(a, f) y = LayerNormalization(s, G)"
    for size, is_stated in ((1, False), (2.5e-4, True)):
        result = normfold.optimize(
            dense(body, V=noise(32, 32) * size), precision="float16-safe", skip="branches"
        )
        assert any("room for only" in note for note in result.report.notes) == is_stated


def test_left_padded_inputs_do_not_fail_the_check_of_the_scaling():
    tail = "o = MatMul(a, h) s = MatMul(o, A) y = LayerNormalization(s, G)"
    model = decoder(tail=tail, A=noise(8, 8) * 3e4, G=np.ones(8))
    mask = np.ones((2, 12), np.int64)
    mask[1, :4] = 0
    inputs = {"ids": np.arange(24).reshape(2, 12), "mask": mask}
    assert normfold.optimize(model, precision="float16-safe", inputs=inputs).report


@pytest.mark.parametrize(
    ("before", "behind"),
    [
        ("m = MatMul(x, A) r = Relu(x) s = Div(m, r)", "LayerNormalization(c, G)"),
        ("s = MatMul(x, A)", "Softmax(c)"),
        ("s = MatMul(x, A)", "Identity(c)"),
    ],
)
def test_clamp_that_scaling_cannot_replace_stays(before, behind):
    text = f"""(float16[n,32] x) => (float16[n,32] y) {{
        {before} low = Neg(high) c = Clip(s, low, high) y = {behind} }}"""
    weights = {"A": noise(32, 32) * 7e3, "G": np.ones(32), "high": np.array(65504)}
    model = graph(text, **{name: value.astype(np.float16) for name, value in weights.items()})
    assert "Clip" in op_types(normfold.optimize(model, precision="float16-safe", check=False).model)


def test_rows_are_evened_where_the_axes_are_made_late():
    text = """(float[6,32] x) => (float[6,32] y) { s = Mul(x, rows) q = Mul(s, s)
        last = Constant<value_ints=[-1]>() v = ReduceMean(q, last) e = Add(v, eps) r = Sqrt(e)
        y = Div(s, r) }"""
    model = graph(text, opset=18, rows=np.array([1e5, 1, 1, 1, 1, 1e-2])[:, None], eps=1e-6)
    result = normfold.optimize(model, precision="float16-safe", skip="fuse", strict=True)
    assert "ReduceMax" in op_types(result.model)


def test_faint_stream_is_scaled_no_further_than_its_weights_allow():
    text = "(float16[n,32] x) => (float16[n,32] y) { s = Mul(x, k) y = LayerNormalization(s, G) }"
    model = graph(text, k=np.linspace(8, 16, 32, dtype="f2"), G=np.ones(32, "f2"))
    inputs = {"x": (X["x"] * 1e-6).astype("f2")}
    assert (
        normfold.optimize(model, precision="float16-safe", inputs=inputs).report.verdict != "differ"
    )
