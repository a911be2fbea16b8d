"""Pieces of one kind share a session, and each still gives its own results."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from normfold import providers
from normfold.errors import Crash, RunError
from normfold.io.load import load
from normfold.options import Settings
from normfold.runners.child import server
from normfold.runners.runtime import Runtime
from normfold.runners.templates import template_of
from tests.helpers import graph, noise

X = noise(3, 3)


@pytest.fixture(scope="module")
def runtime():
    with Runtime(Settings.of({})) as started:
        yield started


def piece(body, **weights):
    return graph(f"(float[3,3] x) => (float[] y) {{ {body} }}", **weights)


def result(runtime, model):
    return runtime.run(load(model), "cpu", [{"x": X}])[0]["y"]


def test_names_and_float_weights_make_no_new_kind(runtime):
    v, w = noise(3, seed=1), noise(3, seed=2)
    first = piece("h = Mul(x, v) y = Relu(h)", v=v)
    second = graph("(float[3,3] a) => (float[] b) { g = Mul(a, w) b = Relu(g) }", w=w)
    assert template_of(load(first)).model == template_of(load(second)).model
    assert (result(runtime, first) == np.maximum(X * v, 0)).all()
    (outputs,) = runtime.run(load(second), "cpu", [{"a": X}])
    assert list(outputs) == ["b"] and (outputs["b"] == np.maximum(X * w, 0)).all()


def cast(dtype):
    return piece("h = CastLike(x, w) a = Mul(h, w) y = Cast<to=1>(a)", w=np.array(0.1, dtype))


def widened(to, dtype):
    return piece(f"h = Cast<to={to}>(x) a = Mul(h, w) y = Cast<to=1>(a)", w=np.array(0.1, dtype))


NEAR_TWINS = {
    "attribute": [piece(f"y = Softmax<axis={axis}>(x)") for axis in (0, 1)],
    "integer": [piece("y = ReduceSum(x, axes)", axes=np.array([axis])) for axis in (0, 1)],
    "type": [cast(np.float32), cast(np.float16)],
    "half type": [widened(10, np.float16), widened(16, ml_dtypes.bfloat16)],
    "shape": [piece("y = Mul(x, w)", w=noise(*shape)) for shape in ((1, 3), (3, 1))],
    "order": [piece(f"y = Sub({operands})", w=noise(3)) for operands in ("x, w", "w, x")],
    "zoom": [piece('y = Resize(x, "", s)', s=np.array([1.0, zoom])) for zoom in (2, 3)],
    "opset": [
        graph("(float[3,3] x) => (float[] y) { y = Softmax<axis=0>(x) }", opset)
        for opset in (11, 13)
    ],
}


@pytest.mark.parametrize("models", NEAR_TWINS.values(), ids=NEAR_TWINS)
def test_near_twins_are_not_mixed_up(models, runtime, monkeypatch):
    assert len({template_of(load(model)).model for model in models}) == 2
    shared = [result(runtime, model) for model in models]
    monkeypatch.setattr("normfold.runners.runtime.template_of", lambda piece: None)
    assert not np.array_equal(*shared)
    for model, found in zip(models, shared):
        assert np.array_equal(found, result(runtime, model))


WIDE = noise(3, 4096)


@pytest.mark.parametrize(
    ("body", "fed_bytes", "call"),
    [
        ("y = MatMul(x, w)", WIDE.nbytes, "run_kept"),
        ("y = MatMul(x, w)", WIDE.nbytes - 1, "run_once"),
        ("v = Abs(w) y = MatMul(x, v)", WIDE.nbytes, "run_once"),
    ],
)
def test_large_weight_is_fed_up_to_the_providers_limit(body, fed_bytes, call, runtime, monkeypatch):
    generous = replace(providers.of("cpu"), fed_bytes=fed_bytes)
    worker, calls = runtime.worker("cpu"), []
    ask = worker.call
    monkeypatch.setattr(providers, "of", lambda name: generous)
    monkeypatch.setattr(worker, "call", lambda *a, **k: calls.append(a[0]) or ask(*a, **k))
    for w in (abs(WIDE), 2 * abs(WIDE)):
        assert load(piece(body, w=w)).weights
        np.testing.assert_allclose(result(runtime, piece(body, w=w)), X @ w, atol=1e-5)
    assert calls[-1] == call


def test_random_ops_start_over(runtime):
    model = piece("y = RandomNormalLike(x)")
    assert (result(runtime, model) == result(runtime, model)).all()


def test_batch_norm_in_training_keeps_a_session_of_its_own():
    body = "y, mean, variance = BatchNormalization<training_mode=1>(x, w, w, w, w)"
    assert template_of(load(piece(body, w=np.ones(3)))) is None


def test_weight_that_is_an_input_can_be_fed_or_left(runtime):
    model = load(graph("(float[3,3] x, float[3] w) => (float[] y) { y = Mul(x, w) }", w=np.ones(3)))
    left, fed = runtime.run(model, "cpu", [{"x": X}, {"x": X, "w": X[0]}])
    assert (left["y"] == X).all() and (fed["y"] == X * X[0]).all()


def test_error_has_the_names_of_the_piece(runtime):
    model = graph("(float[4] pixels) => (float[] y) { y = Relu(pixels) }")
    with pytest.raises(RunError, match="pixels"):
        runtime.run(load(model), "cpu", [{"pixels": X}])


def test_crash_leaves_no_stale_session(runtime):
    model = piece("y = Neg(x)")
    result(runtime, model)
    runtime.worker("cpu")._process.terminate()
    with pytest.raises(Crash):
        result(runtime, model)
    assert (result(runtime, model) == -X).all()


def test_worker_keeps_only_the_latest_sessions():
    worker = server.Server()
    neg, relu, tanh = (piece(f"y = {op}(x)").SerializeToString() for op in ("Neg", "Relu", "Tanh"))
    for model in (neg, relu, neg, tanh):
        worker.run_kept(model, {}, [{"x": X}], "onnxruntime:cpu", most_kept=2)
    assert list(worker._kept["onnxruntime:cpu"]) == [neg, tanh]
