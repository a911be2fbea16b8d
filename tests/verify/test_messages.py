"""What the gate says beside its verdict, and the demands on outputs."""

import numpy as np
import onnx
import pytest

import normfold
from normfold.errors import InputError
from normfold.verify import explain
from tests.helpers import decoder, graph, noise

ROWS = {"x": noise(8, 2, 4, 16)}


def attention(kind="float", gain=1.0):
    body = "key = MatMul(x, A) h = Tanh(key) logits = MatMul(h, B)"
    ends = f"({kind}[n,2,4,16] x) => ({kind}[n,2,4,16] logits, {kind}[n,2,4,16] key)"
    weights = {"A": noise(16, 16) * gain / 4, "B": noise(16, 16, seed=1) / 4}
    dtype = np.float16 if kind == "float16" else np.float32
    return graph(f"{ends} {{ {body} }}", **{name: w.astype(dtype) for name, w in weights.items()})


def missed(report):
    return {item.name for item in report.comparisons if item.verdict == "differ"}


@pytest.mark.parametrize("least", [{"key": 99}, "key:99", [20, "key:99"]])
def test_demand_may_name_its_output(least):
    pair = attention(), attention("float16")
    assert missed(normfold.check(*pair, min_snr=least)) == {"key"}
    assert missed(normfold.check(*pair, min_snr=99)) == {"key", "logits"}


def test_every_demand_on_the_command_line_counts(tmp_path, cli):
    paths = tmp_path / "a.onnx", tmp_path / "b.onnx"
    onnx.save(attention(), paths[0])
    onnx.save(attention("float16"), paths[1])
    assert cli("check", *paths, "--min-snr", "logits:20", "--min-snr", "30")[0] == 0
    assert cli("check", *paths, "--min-snr", "logits:99", "--min-snr", "30")[0] == 1


@pytest.mark.parametrize("least", ["value:20", "key:much", "nan"])
def test_bad_demand_is_refused(least):
    with pytest.raises(InputError, match="--min-snr"):
        normfold.check(attention(), attention(), min_snr=least)


def test_top1_is_not_asked_of_a_cache():
    report = normfold.check(attention(), attention("float16"), lossy=True)
    assert {item.output for item in report.fidelity if item.top1 is not None} == {"logits"}


def test_missed_demand_says_where_the_loss_is_spread():
    report = normfold.check(attention(), attention("float16"), min_snr=99, inputs=ROWS)
    assert "spread out" in report.explanation and "2 × MatMul in float16" in report.explanation
    broken = normfold.check(attention(), attention("float16", 1.1), min_snr=99, inputs=ROWS)
    assert all("spread out" not in item.detail for item in broken.comparisons)


@pytest.mark.parametrize("inputs", [None, ROWS])
def test_verdict_says_if_its_inputs_were_made_up(inputs):
    report = normfold.check(attention(), attention("float16"), min_snr=99, inputs=inputs)
    assert ("made up" in report.explanation) == (inputs is None)


def test_no_count_says_that_all_passed_before_a_layer_differs(tmp_path, cli):
    paths = tmp_path / "a.onnx", tmp_path / "b.onnx"
    narrow = "r = Cast<to=10>(p) f = Cast<to=1>(r)"
    onnx.save(decoder(), paths[0])
    onnx.save(
        decoder(positions=narrow, tail="z = MatMul(a, h) w = Cast<to=10>(z) y = Cast<to=1>(w)"),
        paths[1],
    )
    status, output = cli("check", *paths, "--lossy")
    assert status == 1 and "differ at layer" in output and "lossy layer" not in output
    assert "lossy layer" in cli("check", *paths, "--lossy", "--shape", "t=64")[1]


def test_repeated_notes_are_grouped():
    notes = [f"'key.{n}' has {n}.5 dB, as 'mask' hides it." for n in range(31)]
    other = "'key.0' differs in near ties."
    assert explain.grouped([*notes, other, other]) == [f"{notes[0]} Likewise for 30 more.", other]
