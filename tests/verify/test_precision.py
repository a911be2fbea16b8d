"""Half precision is really rounded, and each tensor has the limit of its own types."""

import ml_dtypes
import numpy as np
import pytest

import normfold
from normfold.graph.editable_model import EditableModel
from normfold.inputs.sizes import Implied
from normfold.io.load import load
from normfold.options import Settings
from normfold.runners.model import ModelRunner
from normfold.runners.runtime import Runtime
from normfold.verify.gate import Rigour, gate
from tests.helpers import graph, noise

RMS = "q = Mul(h, h) v = ReduceMean<axes=[-1]>(q) e = Add(v, eps) s = Sqrt(e) y = Div(h, s)"


def rms_in_float16(gain):
    text = f"(float16[n,16] x) => (float16[n,16] y) {{ h = MatMul(x, W) {RMS} }}"
    return graph(text, W=(noise(16, 16) * gain).astype(np.float16), eps=np.float16(1e-3))


def result_of(model, **feeds):
    with Runtime(Settings.of({})) as runtime:
        return runtime.run(load(model), "cpu", [feeds])[0]["y"]


@pytest.mark.parametrize(("to", "dtype"), [(10, np.float16), (16, ml_dtypes.bfloat16)])
def test_every_op_rounds(to, dtype):
    body = f"h = Cast<to={to}>(x) a = Add(h, big) r = Sub(a, big) y = Cast<to=1>(r)"
    model = graph(f"(float[8] x) => (float[8] y) {{ {body} }}", big=np.array(64, dtype))
    x, big = noise(8), np.array(64, dtype)
    assert (result_of(model, x=x) == (x.astype(dtype) + big - big).astype(np.float32)).all()


def test_ops_in_a_branch_round_too():
    branch = "b () => (float16[8] r{0}) {{ a{0} = Add(x, big) r{0} = Sub(a{0}, big) }}"
    body = f"y = If<then_branch = {branch.format(1)}, else_branch = {branch.format(2)}>(yes)"
    big, x = np.float16(64), noise(8).astype(np.float16)
    model = graph(f"(float16[8] x) => (float16[8] y) {{ {body} }}", big=big, yes=True)
    assert (result_of(model, x=x) == x + big - big).all()


def test_overflow_in_the_candidate_is_named():
    fused = normfold.optimize(rms_in_float16(100), check=False).model
    report = normfold.check(fused, rms_in_float16(100))
    assert report.verdict == "differ" and "overflows float16 at Mul 'q'" in report.explanation


def test_form_that_only_underflows_on_faint_probes_agrees_both_ways():
    fused = normfold.optimize(rms_in_float16(1)).model
    assert normfold.check(fused, rms_in_float16(1)) and normfold.check(rms_in_float16(1), fused)


def test_mending_an_overflow_is_no_difference():
    result = normfold.optimize(rms_in_float16(100), strict=True)
    assert any("reference overflows float16 at Mul 'q'" in note for note in result.report.notes)
    assert normfold.check(rms_in_float16(100), result.model)


@pytest.mark.parametrize(
    "body",
    [
        "y = MatMul(x, W) h = Cast<to=16>(x) z = Cast<to=1>(h)",
        "h = Cast<to=16>(x) z = Cast<to=1>(h) y = MatMul(z, W)",
    ],
    ids=["beside", "before"],
)
def test_one_coarse_tensor_loosens_nothing_else(body):
    text = f"(float[n,16] x) => (float[n,16] y, float[n,16] z) {{ {body} }}"
    right, wrong = (graph(text, W=noise(16, 16) * factor) for factor in (1, 1.02))
    assert normfold.check(right, wrong).verdict == "differ"


@pytest.mark.parametrize("to", [10, 16])
def test_swapping_the_files_keeps_the_verdict(to):
    text = (
        "(float[n,16] x) => (float[n,16] y) {{ h = Cast<to={}>(x) f = Cast<to=1>(h) y = Tanh(f) }}"
    )
    fine, coarse = graph(text.format(1)), graph(text.format(to))
    assert normfold.check(fine, coarse).verdict == normfold.check(coarse, fine).verdict == "differ"


def test_tolerance_keeps_the_layer_checks():
    def model(first, gain=1.0):
        body = f"h = {first}(x) z = Gemm(h, W, b) y = Sigmoid(z)"
        weights = {"W": noise(16, 16) * gain / 4, "b": np.full(16, -14.0)}
        return graph(f"(float[n,16] x) => (float[n,16] y) {{ {body} }}", **weights)

    loose = {"rtol": 1e-2, "atol": 1e-2}
    assert normfold.check(model("Identity"), model("Relu"), **loose).verdict == "differ"
    assert normfold.check(model("Relu"), model("Relu", 1.001), **loose)


def test_overflow_below_zero_on_a_later_input_is_found():
    text = """(float16[n,8] x) => (float16[n,8] y) {
        a = Abs(x) s = Mul(a, k) y = LayerNormalization(s, G) }"""
    model = graph(text, k=np.float16(-3000), G=np.ones(8, np.float16))
    inputs = [{"x": (noise(4, 8) * size).astype(np.float16)} for size in (1, 30)]
    notes = normfold.optimize(
        model, inputs=inputs, precision="float16-safe", strict=True
    ).report.notes
    assert any("reference overflows float16 at Mul 's'" in note for note in notes)


def test_overflow_is_found_in_a_reference_whose_nodes_are_not_sorted():
    def model(middle):
        body = f"{middle} y = Cast<to=1>(r) h = Cast<to=10>(x)"
        return graph(f"(float[n,16] x) => (float[n,16] y) {{ {body} }}", k=np.float16(512))

    old, new = (
        load(model("q = Mul(h, k) r = Div(q, k)")),
        load(model("q = Div(h, k) r = Mul(q, k)")),
    )
    with Runtime(Settings.of({"inputs": {"x": noise(4, 16) * 1000}})) as runtime:
        sides = (ModelRunner(runtime, "cpu", side) for side in (old, new))
        outcome = gate(*sides, Implied.of(EditableModel(old).facts), Rigour(layers=False))
    assert outcome.agrees and "overflows float16 at Mul 'q'" in outcome.notes[-1]
