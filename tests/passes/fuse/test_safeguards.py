"""A fused norm takes all that its site can see, and costs nothing where it need not."""

import numpy as np
import pytest
from onnx import helper

import normfold
from normfold.passes.fuse import safeguards
from tests.cases import extremes, judge
from tests.cases.builder import ints, rms_scale, standardize
from tests.helpers import TARGETS, case_of, op_types, parse, reasons, rewritten, run

IN = "InstanceNormalization"


def instance_norm(g, x):
    return g.affine(standardize(g, x, (2, 3), eps=1e-12), 3, 1, 1)


def test_white_image_gives_the_bias():
    case = case_of(lambda g: instance_norm(g, g.input("N", 3, 64, 64)))
    white = np.full((1, 3, 64, 64), 255, np.float32)
    model = normfold.optimize(case.model).model
    assert op_types(model) == ["Slice", "Sub", IN]
    np.testing.assert_array_equal(run(model, x=white), run(case.model, x=white))


def test_form_that_fails_on_a_flat_image_does_not_pass_its_check(monkeypatch):
    monkeypatch.setattr(safeguards, "less_first_element", lambda x, *sizes: x)
    result = normfold.optimize(case_of(lambda g: instance_norm(g, g.input(1, 3, 64, 64))).model)
    assert reasons(result) == ["check-failed"] and "flat" in result.report.sites[0].because


def group_norm(g, x):
    y = standardize(g, g.Reshape(x, ints(0, 2, -1)), (2,), eps=1e-12)
    return g.affine(g.Reshape(y, g.Shape(x), allowzero=1), 6, 1, 1)


@pytest.mark.parametrize("target", ["generic", "tensorrt:10.15", "openvino:2026.3", "ncnn"])
@pytest.mark.parametrize(("norm", "channels"), [(instance_norm, 3), (group_norm, 6)])
def test_flat_and_empty_images_hold_for_every_target(norm, channels, target):
    case = case_of(lambda g: norm(g, g.input("N", channels, "H", "W")))
    model = normfold.optimize(case.model, target=target).model
    assert "Sqrt" not in op_types(model)
    for shape in ((1, channels, 37, 41), (1, channels, 4, 0)):
        image = np.full(shape, 255, np.float32)
        np.testing.assert_allclose(run(model, x=image), run(case.model, x=image), atol=1e-5)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("norm", [instance_norm, standardize, rms_scale])
def test_empty_axis_gives_an_empty_result(norm, target):
    def build(g):
        return norm(g, g.Tanh(g.input("N", 3, "H", "W")))

    model = rewritten(build, opset=13, target=target).model
    assert run(model, x=np.zeros((1, 3, 4, 0), np.float32))[0].shape == (1, 3, 4, 0)


def test_site_behind_a_trained_conv_needs_no_safeguard():
    def build(g):
        x = g.input("N", 3, "H", "W")
        return instance_norm(g, g.Add(g.conv(x, 3, 3), g.Relu(g.conv(x, 3, 3))))

    assert op_types(rewritten(build).model) == ["Conv", "Conv", "Relu", "Add", IN]


def test_site_stays_if_its_safeguard_needs_a_higher_opset():
    result = rewritten(
        lambda g: instance_norm(g, g.input("N", 3, "H", "W")), opset=13, raise_to="keep"
    )
    assert reasons(result) == ["opset-too-low"] and IN not in op_types(result.model)


@pytest.mark.parametrize("stale_output", [False, True])
def test_stale_size_does_not_reach_the_scale(stale_output):
    def build(g):
        hidden = g.conv(g.input(1, 6, "W"), 6, 6, (1,), out="hidden")
        return g.Relu(g.Mul(rms_scale(g, g.Tanh(hidden)), g.gain(6, 1)))

    model = extremes.with_stale_shapes(case_of(build).model)
    if stale_output:
        model.graph.output.append(helper.make_tensor_value_info("hidden", 1, [1, 6, 9]))
    feeds = [{"x": np.random.default_rng(0).normal(size=(1, 6, 14)).astype(np.float32)}]
    result = normfold.optimize(model, check=False).model
    assert "RMSNormalization" in op_types(result)
    new, old = (judge.run(item, feeds, optimized=True)[0][0] for item in (result, model))
    np.testing.assert_allclose(new, old, atol=1e-5)


def test_size_that_a_loop_body_declares_is_not_believed():
    model = parse("""g (float[2, W] x) => (float[2, W] y) <float e = {1e-5}, int64 trips = {1}> {
        y = Loop(trips, "", x) <body = b (int64 i, bool go, float[2, 4] row)
        => (bool on, float[2, W] z)
        { on = Identity(go) q = Mul(row, row) v = ReduceMean<axes = [-1]>(q) p = Add(v, e)
          s = Sqrt(p) z = Div(row, s) }> }""")
    result = normfold.optimize(model, check=False).model
    x = np.float32([[3, 4, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1]])
    assert "RMSNormalization" in op_types(result)
    truth = x / np.sqrt((x**2).mean(1, keepdims=True))
    np.testing.assert_allclose(judge.run(result, [{"x": x}], True)[0][0], truth, rtol=1e-4)
