import json

import numpy as np
import onnx
import pytest

from tests.helpers import graph, noise
from tools import compare_cuda
from tools.cuda import forms, nets
from tools.cuda.estimate import estimate
from tools.cuda.race import signal_to_noise
from tools.cuda.standings import captured_where_allowed, gain

NET = "resnet50"
MODEL = '<ir_version: 9, opset_import: ["": 17]> g (float[n, 4] x) => (float[n, m] y) { %s }'


def test_the_gain_is_over_the_faster_peer_that_works():
    cells = {"float32": {"ms": 8}, "converter": {"ms": 6, "dB": 50}, "cuda": {"ms": 2, "dB": 50}}
    assert gain(cells | {"optimizer": {"ms": 4, "dB": 50}}, "cuda") == 2
    for broken in ({"ms": 4, "dB": None}, {"ms": 4, "dB": 19}, {"error": "crashes"}):
        assert gain(cells | {"optimizer": broken}, "cuda") == 3
        assert gain(cells | {"converter": broken}, "cuda") == 4
        assert gain(cells | {"cuda": broken}, "cuda") is None


def test_a_form_that_cannot_be_captured_keeps_its_plain_time():
    results = {
        "small": {"converter": {"ms": 6, "dB": 50}, "cuda": {"ms": 4, "dB": 50}},
        "small, captured": {"converter": {"error": "refused"}, "cuda": {"ms": 1, "dB": 50}},
    }
    assert gain(captured_where_allowed(results, "small"), "cuda") == 6


def test_signal_to_noise():
    ones = np.ones(4, np.float32)
    assert signal_to_noise(ones, 1.01 * ones) == pytest.approx(40)
    assert signal_to_noise(ones, np.nan * ones) is None


def test_forms_that_fail_do_not_stop_the_others(tmp_path, capsys):
    (tmp_path / NET).mkdir()
    for form, body in {
        "float32": "y = Relu(x)",
        "standard": "y = Neg(x)",
        "cuda": "s = Constant<value_ints = [1, 4]>() y = Reshape(x, s)",
    }.items():
        onnx.save(onnx.parser.parse_model(MODEL % body), forms.path_of(tmp_path, NET, form))
    for size, batch in zip(nets.SIZES, (1, 3)):
        np.savez(nets.inputs_of(tmp_path, NET, size), x=np.ones((batch, 4), np.float32))

    compare_cuda.main([str(tmp_path), NET, "--provider", "cpu", "--seconds", "0"])

    small, large = json.loads((tmp_path / "results.json").read_text())[NET].values()
    assert small["converter"]["dB"] > 60 > 0 > small["standard"]["dB"]
    assert "ms" in small["cuda"] and "error" in large["cuda"]
    assert "Geometric mean" in capsys.readouterr().out


def test_the_estimate_counts_kernels_and_bytes_but_no_views_or_sizes():
    body = "h = Relu(x) s = Shape(h) r = Reshape(h, s) y = Add(r, x)"
    found = estimate(onnx.parser.parse_model(MODEL % body), {"x": (1000, 4)})
    assert (found.kernels, found.unsized, found.can_be_captured) == (2, 0, True)
    assert found.megabytes == pytest.approx(5 * 16_000 / 1e6)
    assert found.ms > found.captured_ms > 0


def test_the_estimate_follows_shapes_through_a_conv_with_the_channels_last():
    body = """h = com.microsoft.NhwcConv<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x, W)
        s = Shape(h) r = Reshape(h, s) y = Relu(r)"""
    model = graph(f"(float[n,8,8,2] x) => (float[n,4,4,5] y) {{ {body} }}", W=noise(5, 3, 3, 2))
    model.opset_import.add(domain="com.microsoft", version=1)
    found = estimate(model, {"x": (1, 8, 8, 2)})
    assert found.megabytes == pytest.approx(4 * (128 + 90 + 3 * 80) / 1e6)
