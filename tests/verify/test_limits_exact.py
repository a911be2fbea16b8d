"""Either side of each tuned number that judges models with the same number formats."""

import numpy as np
from onnx.numpy_helper import from_array

import normfold
from normfold.graph.dataflow import Dataflow
from normfold.io.stored_model import StoredModel
from normfold.verify.inputs import probes, thresholds
from normfold.verify.measure import metrics, tables
from tests.helpers import graph, noise
from tests.verify.limit_pairs import either_side

X = noise(64, 16)  # Its peak is about 4, as is that of a probe.


def model(body, **constants):
    return graph(f"(float[64,16] x) => (float[64,16] y) {{ {body} }}", **constants)


def verdict(old, new, x=X):
    return normfold.check(old, new, inputs={"x": x}).verdict


def hidden_gain(gain, dtype, *, quiet=1e-3, op="Mul", rows=64):
    """The verdict on a layer's wrong gain, which a loud second input hides from the output."""
    kind = {"float32": "float", "float64": "double", "float16": "float16"}[dtype]
    ends = f"({kind}[{rows},16] x, {kind}[{rows},16] z) => ({kind}[{rows},16] y)"
    unit = np.eye(16) if op == "MatMul" else np.ones(16)

    def scaled(factor):
        found = graph(f"{ends} {{ h = {op}(x, w) y = Add(h, z) }}")
        found.graph.initializer.append(from_array((unit * factor).astype(dtype), "w"))
        return found

    x, z = (noise(rows, 16, seed=seed).astype(dtype) for seed in (0, 1))
    return normfold.check(scaled(1), scaled(gain), inputs={"x": x * quiet, "z": z * 1000}).verdict


@either_side("FLOAT32_ERROR", {7e-6: "agree", 1.4e-5: "differ"})
def test_float32_layer_may_err_by_what_rounding_explains(value, wanted):
    assert hidden_gain(1 + value, "float32") == wanted


@either_side("FLOAT64_ERROR", {7e-13: "agree", 1.4e-12: "differ"})
def test_float64_layer_may_err_by_what_rounding_explains(value, wanted):
    assert hidden_gain(1 + value, "float64") == wanted


@either_side("FLOAT16_ERROR", {2e-3: "agree", 6e-3: "differ"})
def test_float16_layer_may_err_by_what_rounding_explains(value, wanted):
    assert hidden_gain(1 + value, "float16", quiet=1) == wanted


@either_side("CHANNEL_GAIN", {7e-7: "agree", 1.5e-6: "differ"})
def test_gain_of_a_linear_layer_is_held_tighter_than_its_error(value, wanted):
    assert hidden_gain(1 + value, "float32", op="MatMul") == wanted


@either_side("MANY_NUMBERS", {12: "agree", 20: "differ"})
def test_gain_is_judged_only_on_enough_rows(value, wanted):
    assert hidden_gain(1 + 5e-6, "float32", op="MatMul", rows=value) == wanted


@either_side("GAIN_SIGMAS", {6: False, 10: True})
def test_gain_counts_only_if_chance_cannot_explain_it(value, wanted):
    signal, rounding = np.tile([[1.0, -1, 1, -1]], 25), np.tile([[1e-5, 1e-5, -1e-5, -1e-5]], 25)
    sigma = 1e-6  # Of a gain measured on 100 such points.
    _, certain = metrics.gain_error(signal, signal * (1 + value * sigma) + rounding, axis=0)
    assert (certain > 0) == wanted


@either_side("JITTER_FACTOR", {6: "agree", 16: "differ"})
def test_output_may_err_by_some_multiples_of_its_jitter(value, wanted):
    x = 1 + np.abs(X) / 100  # One rounding step of these is 2**-23.
    new = model("y = Mul(x, gain)", gain=1 + value * 2**-23)
    assert verdict(model("y = Identity(x)"), new, x) == wanted


@either_side("CHAOS", {0.03: "agree", 0.08: "inconclusive"})
def test_output_with_too_wide_a_limit_proves_nothing(value, wanted):
    # One rounding step of x is 1/128, and the limit is ten of them as a share of the peak of y.
    x = 98304 + X / np.abs(X).max() * np.float32(10 / 128 / value)
    old, new = model("y = Sub(x, c)", c=98304.0), model("y = Add(x, c)", c=-98304.0)
    assert verdict(old, new, x) == wanted


def shifted(shift, tail="y = Neg(h)", **constants):
    """The verdict on a small shift, which only a faint probe can show."""
    old, new = (model(f"h = Sub(x, s) {tail}", s=s, **constants) for s in (0.0, shift))
    return verdict(old, new, X * 100)


@either_side("FAINTEST", {2e-8: "agree", 7e-8: "differ"})
def test_faintest_probe_shows_a_tiny_shift(value, wanted):
    assert shifted(value) == wanted


@either_side("FAR_MORE", {60: "differ", 170: "agree"})
def test_error_is_cancelled_if_the_next_layer_leaves_far_less_of_it(value, wanted):
    peak = 4e-3  # Of the faintest probe.
    assert shifted(1e-6, "y = Add(h, bias)", bias=value * peak) == wanted


def has_own_probe(root):
    """Whether a norm whose ε is the square of this gets one probe more than the usual three."""
    norm = model(f"y = LayerNormalization<epsilon={root**2:e}>(x, w)", w=noise(16))
    piece = StoredModel(norm)
    return {3: False, 4: True}[len(probes.Probes({"x": X}, ["x"], seed=0).noise((piece, piece)))]


@either_side("FAINT", {0.02: False, 0.045: True})
def test_faint_probe_stands_for_an_epsilon_near_it(value, wanted):
    assert has_own_probe(value) == wanted


@either_side("CLEARLY_MORE", {2.2: False, 4: True})
def test_epsilon_clearly_apart_from_every_probe_gets_its_own(value, wanted):
    assert has_own_probe(1e-3 / value) == wanted


def bent(tail, **constants):
    """The verdict on a tail that the reference lacks, where no probe holds pixels."""
    old, new = (
        model(f"h = MatMul(x, W) {end}", W=np.eye(16), **constants)
        for end in ("y = Identity(h)", tail)
    )
    return verdict(old, new)


@either_side("LOUD", {70: "differ", 200: "agree"})
def test_loud_probe_finds_a_bend_that_no_constant_gives_away(value, wanted):
    assert (
        bent("a = Add(h, bend) b = Div(a, two) y = Min(h, b)", bend=float(value), two=2.0) == wanted
    )


@either_side("OUT_OF_REACH", {7e5: "differ", 1.5e6: "agree"})
def test_huge_bound_stands_for_none(value, wanted):
    assert bent("y = Min(h, cap)", cap=value) == wanted


@either_side("SMALL_COUNT", {6: [], 10: [10]})
def test_only_a_count_that_inputs_may_not_pass_is_a_threshold(value, wanted):
    wrapped = graph("(int64[n] x) => (int64[n] y) { y = Div(x, count) }", count=value)
    flow = Dataflow(StoredModel(wrapped), ["x"])
    assert [item.limit for item in thresholds.among(flow, [0], is_old=True)] == wanted


@either_side("PAIRED_DB", {35.5: "h", 32.5: "y"})
def test_renamed_tensor_with_a_small_fault_is_named(value, wanted):
    old = model("h = Mul(x, gain) y = Sin(h)", gain=2.0)
    new = model("k = Mul(x, gain) y = Sin(k)", gain=2 + 2 * 10 ** (-value / 20))
    report = normfold.check(old, new, inputs={"x": X})
    assert report.verdict == "differ"
    assert [c.name for c in report.comparisons if c.scope == "layer"] == [wanted]


@either_side("REACH", {50: "agree", 80: "differ"})
def test_shift_is_cancelled_only_by_a_softmax_within_reach(value, wanted):
    chain = " ".join(f"h{i + 1} = Neg(h{i})" for i in range(value))
    body = f"h0 = Sub(x, shift) {chain} y = Softmax(h{value})"
    assert verdict(model(body, shift=0.0), model(body, shift=2**-10)) == wanted


@either_side("WIDE_ROW", {3: (), 4: ((0, "T"),)})
def test_small_table_is_compared_in_every_row_only_if_those_are_wide(value, wanted):
    picked = graph("(int64[n] i) => (float[n,w] y) { y = Gather(T, i) }", T=noise(3, value))
    assert tables.lookups(Dataflow(StoredModel(picked), ["i"]), [0]) == wanted


@either_side("BOXES", {100: 1024, 200: 1600})
def test_suppression_is_tried_on_enough_boxes(value, wanted):
    threshold = thresholds.Threshold(True, "NonMaxSuppression", "kept", "boxes", value, (1,))
    assert threshold.goal == wanted
