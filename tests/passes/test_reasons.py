"""Every reason for leaving a site has a graph that earns it, and a line in the manual."""

import numpy as np
import pytest

import normfold
from normfold.graph import patch_pieces
from normfold.passes import weights
from normfold.remarks import Reason
from tests.cases import REGISTRY
from tests.cases.builder import F16, rms_scale
from tests.helpers import ROOT, case_of, op_types, parse, reasons


def named(name, **options):
    return lambda: (REGISTRY[name]().model, options)


def built(build, target="onnxruntime", **options):
    return lambda: (case_of(build, **options).model, {"target": target})


def dense(g, weight):
    return g.bn(g.Gemm(g.input("N", 4), weight), 4)


def tied(g):
    weight = g.const(g.weight(200, 200))
    return g.bn(g.Gemm(g.Tanh(g.Gemm(g.input("N", 200), weight)), weight), 200)


def per_tensor(g):
    return dense(g, g.DequantizeLinear(np.ones((4, 4), np.int8), 0.1))


def mask_without_division(g):
    x = g.input("N", 4)
    return g.Mul(x, g.Floor(g.Add(g.RandomUniformLike(x), 0.8)))


def running_mean_in_use(g):
    y, mean, _ = g.bn(g.input("N", 4), 4, training_mode=1, out=3)
    return g.Add(y, mean)


def vast():
    graph = """g (float[1, 100000000] x) => (float[1, 2] y)
        <float[2] p = {1, 2}, int64[2] shape = {100000000, 2}>
        { w = Expand(p, shape) z = Gemm(x, w) y = BatchNormalization(z, p, p, p, p) }"""
    return parse(graph), {}


def unknown_rank():
    graph = """g (float[2, 2] x) => (float[2, 2] y) <float[2] p = {1, 2}>
        { z = local.Mystery(x) y = BatchNormalization(z, p, p, p, p) }"""
    return parse(graph), {}


EXAMPLES = {
    Reason.ACTIVATION_SHARED: named("trap_conv_output_reused"),
    Reason.BATCH_STATISTICS: named("trap_train_bn_without_statistics"),
    Reason.EPSILON_AS_FLOOR: built(
        lambda g: g.Div(x := g.input("N", 8), g.Max(g.ReduceL2(x, axes=[1]), 1e-6))
    ),
    Reason.EPSILON_NOT_CONSTANT: built(
        lambda g: rms_scale(g, g.input("N", 8), eps=g.Abs(g.input(1, name="e")))
    ),
    Reason.EPSILON_OUTSIDE_ROOT: named("trap_epsilon_outside_sqrt"),
    Reason.EPSILON_PRECISION: built(lambda g: rms_scale(g, g.input("N", 8)), dtype=np.float64),
    Reason.EXACT_VALUES: built(
        lambda g: g.Floor(
            g.BatchNormalization(g.input("N", 2), *np.array([[3, 5], [0, 1], [1, 2], [9, 9.0]]))
        )
    ),
    Reason.ILL_CONDITIONED: built(
        lambda g: g.Gemm(g.Sub(g.Mul(g.input("N", 4), g.gain(4)), 100.0), g.weight(4, 2)), dtype=F16
    ),
    Reason.INT8_ACCURACY: built(
        lambda g: g.Mul(g.MatMul(g.input("N", 4), np.ones((4, 4))), np.array([9, 0.1, 0.2, 0.3]))
    ),
    Reason.KEEP_RATE_UNKNOWN: built(mask_without_division),
    Reason.MODE_IS_INPUT: built(
        lambda g: g.Dropout(g.input("N", 4), 0.5, g.input(name="m", values=[True, False]))
    ),
    Reason.NO_FASTER_FORM: named("gn_via_instancenorm"),
    Reason.NO_LINEAR_NEIGHBOUR: built(lambda g: g.bn(g.input("N", 4), 4)),
    Reason.NOT_A_NORM: named("trap_exponent_not_two"),
    Reason.NOT_PER_CHANNEL: named("trap_bn_not_spatial"),
    Reason.OPSET_TOO_LOW: named("rms_opset17", opset="keep"),
    Reason.PADDING: named("trap_bn_before_padded_conv"),
    Reason.QUANTIZED: built(per_tensor),
    Reason.SHAPE_UNKNOWN: unknown_rank,
    Reason.SKIPPED: named("conv2d_bn", skip="fold"),
    Reason.STATISTICS_IN_USE: built(running_mean_in_use),
    Reason.TARGET_LACKS_OP: named("rms_opset17", target="mnn"),
    Reason.TOO_LARGE: vast,
    Reason.WEIGHT_IS_COMPUTED: built(
        lambda g: g.bn(g.Conv(g.input("N", 4, 4), g.Tanh(g.input(4, 4, 1, name="w"))), 4)
    ),
    Reason.WEIGHT_IS_INPUT: named("trap_overridable_initializer"),
    Reason.WEIGHT_OVERFLOW: named("trap_fp16_fold_overflow"),
    Reason.WEIGHT_SHARED: built(tied),
}


@pytest.mark.parametrize("reason", EXAMPLES)
def test_reason_is_given(reason):
    model, options = EXAMPLES[reason]()
    report = normfold.inspect(model, **options)
    assert any(site.reason == reason and site.because for site in report.sites), report.sites


def test_rewrite_that_fails_its_check_is_not_applied(monkeypatch):
    scaled = weights.scaled
    monkeypatch.setattr(
        weights, "scaled", lambda value, factor, facts: scaled(value, factor * 1.001, facts)
    )
    result = normfold.optimize(REGISTRY["conv2d_bn"]().model)
    assert reasons(result) == [Reason.CHECK_FAILED]
    assert op_types(result.model) == ["Conv", "BatchNormalization"] and result.report


def test_rewrite_that_cannot_be_checked_is_not_applied(monkeypatch):
    monkeypatch.setattr(patch_pieces, "MAX_PROBE_ELEMENTS", 1)
    result = normfold.optimize(REGISTRY["conv2d_bn"]().model)
    assert reasons(result) == [Reason.CHECK_IMPOSSIBLE] and result.report.rewrites == []


@pytest.mark.parametrize("reason", Reason)
def test_reason_is_tested_and_documented(reason):
    from_checks = Reason.CHECK_FAILED, Reason.CHECK_IMPOSSIBLE, Reason.UNSTABLE_KERNEL
    assert reason in {*EXAMPLES, *from_checks}
    assert f"`{reason}`" in (ROOT / "docs" / "rules.md").read_text(encoding="utf-8")
