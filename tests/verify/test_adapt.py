"""--adapt and --output compare models whose interfaces differ."""

import numpy as np
import onnx
import pytest

import normfold
from normfold.io import protos
from tests.helpers import decoder, graph, noise

BODY = "y = MatMul(x, W) z = Tanh(y)"


def pair(signature="(float[n,8] x) => (float[n,8] y, float[n,8] z)", body=BODY, gain=1.0):
    return graph(f"{signature} {{ {body} }}", W=noise(8, 8) * gain / 3)


def renamed(model, **names):
    protos.rename(model.graph, names)
    for info in (*model.graph.input, *model.graph.output):
        info.name = names.get(info.name, info.name)
    return model


def half_ends(gain):
    body = "f = Cast<to=1>(x) a = MatMul(f, W) b = Tanh(a) y = Cast<to=10>(a) z = Cast<to=10>(b)"
    return pair("(float16[n,8] x) => (float16[n,8] y, float16[n,8] z)", body, gain)


VARIANTS = {
    "renamed": lambda gain: renamed(pair(gain=gain), x="image", y="a", z="b"),
    "names swapped with the inside": lambda gain: renamed(pair(gain=gain), x="W", W="x"),
    "reordered": lambda gain: pair("(float[n,8] x) => (float[n,8] z, float[n,8] y)", gain=gain),
    "both": lambda gain: renamed(VARIANTS["reordered"](gain), y="b", z="a"),
    "fixed": lambda gain: pair("(float[5,8] x) => (float[5,8] y, float[5,8] z)", gain=gain),
    "fewer outputs": lambda gain: pair("(float[n,8] x) => (float[n,8] z)", gain=gain),
    "float16 ends": half_ends,
}


@pytest.mark.parametrize("name", VARIANTS)
def test_other_interface_agrees_only_when_adapted(name):
    assert normfold.check(pair(), VARIANTS[name](1)).verdict == "differ"
    for models in ((pair(), VARIANTS[name](1)), (VARIANTS[name](1), pair())):
        report = normfold.check(*models, adapt=True)
        assert report and any("were paired" in note for note in report.notes), report.explanation
    assert normfold.check(pair(), VARIANTS[name](1.02), adapt=True).verdict == "differ"


def test_renamed_and_reordered_inputs_are_paired_by_their_use():
    candidate = renamed(decoder(ids="int32"), ids="in1", mask="in0")
    candidate.graph.input.reverse()
    report = normfold.check(decoder(), candidate, adapt=True)
    assert report and "'ids' int64 as 'in1' int32" in report.notes[0]


def test_input_without_a_partner_is_a_difference():
    more = pair("(float[n,8] x, int64[n] k) => (float[n,8] y, float[n,8] z)")
    assert "interface" in normfold.check(pair(), more, adapt=True).explanation
    assert normfold.check(more, pair(), adapt=True)


def with_second_output(name, line, shape="n,8"):
    signature = f"(float[n,8] x) => (float[n,8] y, float[{shape}] {name})"
    return pair(signature, f"y = MatMul(x, W) {name} = {line}")


THREE_OUTPUTS = pair(
    "(float[n,8] x) => (float[n,8] y, float[n,8] hidden, float[n,8] z)", f"{BODY} hidden = Relu(x)"
)


@pytest.mark.parametrize(("line", "verdict"), [("Tanh(y)", "agree"), ("Neg(y)", "differ")])
def test_renamed_output_is_judged_whatever_its_values(line, verdict):
    fewer = with_second_output("out", line)
    for models in ((THREE_OUTPUTS, fewer), (fewer, THREE_OUTPUTS)):
        assert normfold.check(*models, adapt=True).verdict == verdict


@pytest.mark.parametrize("shape", ["n,1", "?,?"])
def test_further_output_of_another_shape_stands_for_none(shape):
    other = with_second_output("best", "ReduceMax<axes=[1]>(y)", shape)
    report = normfold.check(THREE_OUTPUTS, other, adapt=True)
    assert report and "the reference has none for 'best'" in report.notes[0]


def test_output_picks_what_is_judged():
    wrong = pair(body="y = MatMul(x, W) z = Sigmoid(y)")
    assert normfold.check(pair(), wrong, output="y")
    assert normfold.check(pair(), wrong, output=["z"]).verdict == "differ"
    assert (
        normfold.check(pair(), VARIANTS["fewer outputs"](1), output="y", adapt=True).verdict
        == "differ"
    )
    with pytest.raises(normfold.InputError, match="no output 'w'"):
        normfold.check(pair(), wrong, output="w")


def test_bench_adapts_and_holds_to_a_speedup(tmp_path, cli):
    other = renamed(VARIANTS["fixed"](1), x="image")
    for name, model in (("a", pair()), ("b", other)):
        onnx.save(model, tmp_path / f"{name}.onnx")
    line = ["bench", tmp_path / "a.onnx", tmp_path / "b.onnx", "--seconds", "0.05"]
    assert cli(*line)[0] == 2
    status, output = cli(*line, "--adapt", "--min-speedup", "1e-9")
    assert status == 0 and "x [5, 8]" in output
    status, output = cli(*line, "--adapt", "--min-speedup", "1e9")
    assert status == 1 and "too slow" in output


def test_given_inputs_are_the_references():
    feeds = {"x": noise(3, 8).astype(np.float64)}
    assert normfold.check(pair(), VARIANTS["renamed"](1), adapt=True, inputs=feeds)


@pytest.mark.parametrize(("classes", "agrees"), [(200, True), (1000, False)])
def test_narrow_output_type_hides_no_difference(classes, agrees):
    best = f"(float[n,{classes}] x) => (%s[n,1] y) {{ a = ArgMax<axis=1>(x) y = Cast<to=%d>(a) }}"
    narrow, wide = graph(best % ("uint8", 2)), graph(best % ("int64", 7))
    assert bool(normfold.check(narrow, wide, adapt=True)) == agrees
    assert bool(normfold.check(wide, narrow, adapt=True)) == agrees


def test_truncated_output_differs_from_the_float():
    text = "(float[n,8] x) => (%s[n,8] y) { m = Mul(x, k) y = Cast<to=%d>(m) }"
    whole, exact = graph(text % ("int64", 7), k=3.0), graph(text % ("float", 1), k=3.0)
    assert normfold.check(whole, exact, adapt=True).verdict == "differ"
