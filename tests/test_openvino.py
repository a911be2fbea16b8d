"""What --target generic writes must mean the same to a second runtime."""

import sys

import numpy as np
import pytest

import normfold
from tests.cases import REGISTRY, judge
from tests.helpers import ROOT, graph

sys.modules["openvino_telemetry"] = None  # Or importing openvino reports home.
openvino = pytest.importorskip("openvino", reason="needs the openvino extra")

PREBUILT = ROOT / "models" / "corpus" / "prebuilt"
CASES = [
    "gn_via_instancenorm",
    "gn_decomposed_opset18",
    "in_decomposed",
    "ln_channels_first",
    "rms_opset17",
]


def assert_same_in_openvino(model, feeds, folder):
    normfold.optimize(model, target="generic").save(folder / "m.onnx")
    compiled = openvino.Core().compile_model(
        folder / "m.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    (expected,) = judge.run(model, [feeds])[0]
    np.testing.assert_allclose(
        compiled(feeds)[0], expected, rtol=0, atol=1e-4 * np.abs(expected).max()
    )


@pytest.mark.parametrize("name", CASES)
def test_case(name, tmp_path):
    case = REGISTRY[name]()
    assert_same_in_openvino(case.model, case.feeds[1], tmp_path)


@pytest.mark.parametrize("name", ["keras_tf2onnx", "flax_jax2onnx"])
def test_real_model(name, tmp_path):
    feeds = dict(np.load(PREBUILT / f"{name}.inputs.npz"))
    assert_same_in_openvino(judge.onnx.load(PREBUILT / f"{name}.onnx"), feeds, tmp_path)


def test_two_runtimes_are_compared_and_the_op_they_differ_in_is_named():
    options = {"provider": "openvino", "reference_provider": "cpu"}
    path = PREBUILT / "flax_jax2onnx.onnx"
    assert "against cpu" in normfold.check(path, path, **options).explanation
    # Each runtime draws its own random numbers.
    body = "a = Tanh(x) r = RandomUniformLike(a) y = Add(a, r)"
    model = graph(f"(float[4,8] x) => (float[4,8] y) {{ {body} }}")
    assert "differ at layer" in normfold.check(model, model, **options).explanation
