"""A recording of made-up inputs also holds faint, loud and long ones."""

import json

import numpy as np
import pytest

import normfold
from normfold.inputs import recording
from normfold.runners.recorded import Extra, RecordedRunner
from tests.helpers import decoder, graph, noise


def layer(body, **constants):
    text = f"(float[n,32] x) => (float[n,32] y) {{ h = MatMul(x, W) {body} }}"
    return graph(text, W=noise(32, 32), **constants)


def fused_norm(eps):
    return layer(f"y = LayerNormalization<epsilon={eps:.1e}>(h, G)", G=noise(32))


def spelled_norm(eps):
    body = """m = ReduceMean<axes=[-1]>(h) c = Sub(h, m) q = Mul(c, c) v = ReduceMean<axes=[-1]>(q)
        e = Add(v, eps) s = Sqrt(e) z = Div(c, s) y = Mul(z, G)"""
    return layer(body, G=noise(32), eps=eps)


def extras(model, folder, **options):
    """By kind, the inputs of each extra set with its widening."""
    normfold.record(model, folder, **options)
    made = recording.read(folder, model)
    return {e.kind: (made.sets[place][0], e.widening) for place, e in made.extras.items()}


@pytest.mark.parametrize(("eps", "other"), [(1e-5, 1e-6), (1e-5, 1e-12), (1e-12, 1e-6)])
def test_changed_epsilon_differs(eps, other, tmp_path):
    normfold.record(spelled_norm(eps), tmp_path)
    assert normfold.check(tmp_path, fused_norm(eps))
    assert normfold.check(tmp_path, fused_norm(other)).verdict == "differ"


def test_lost_cap_differs(tmp_path):
    def capped(line):
        return layer(f"s = Mul(h, small) {line}", small=0.02, zero=0.0, six=6.0)

    normfold.record(capped("y = Clip(s, zero, six)"), tmp_path)
    assert normfold.check(tmp_path, capped("r = Relu(s) y = Min(r, six)"))
    assert normfold.check(tmp_path, capped("y = Relu(s)")).verdict == "differ"


def test_shorter_window_differs(tmp_path):
    assert extras(decoder(window=1024), tmp_path).keys() == {"long"}
    assert normfold.check(tmp_path, decoder(window=1024))
    assert normfold.check(tmp_path, decoder(window=512)).verdict == "differ"


def test_long_set_ends_with_the_position_table(tmp_path):
    text = """(float[n,t,4] x) => (float[n,t,4] y) {
        t = Shape<start=1, end=2>(x) p = Slice(table, zero, t) y = Add(x, p) }"""
    feeds, _ = extras(graph(text, table=noise(512, 4), zero=[0]), tmp_path)["long"]
    assert feeds["x"].shape == (1, 512, 4)


def test_long_set_stays_small(tmp_path):
    wide = graph("(int64[n,t] i) => (float[n,t,3000] y) { y = Gather(E, i) }", E=noise(9, 3000))
    assert extras(wide, tmp_path)["long"][0]["i"].shape == (1, 1032)


def test_only_signals_are_scaled_and_only_within_their_range(tmp_path):
    text = """(float[n,8] x, float[n,8] ranged, float[n,8] mask, float speed) => (float[n,8] y) {
        a = Add(x, ranged) b = Mul(a, speed) off = Sub(one, mask) hidden = Mul(off, fill)
        y = Add(b, hidden) }"""
    found = extras(graph(text, one=1.0, fill=-1e4), tmp_path, range="ranged:2,3")
    faint, loud = found["faint"][0], found["loud"][0]
    assert faint["x"].std() < 0.01 and loud["x"].std() > 50
    assert faint["speed"] == loud["speed"] and faint["mask"].min() == loud["mask"].max() == 1
    assert 2 <= faint["ranged"].min() < faint["ranged"].max() < 2.01
    assert 2 <= loud["ranged"].min() < loud["ranged"].max() <= 3


def test_given_inputs_get_no_extra_sets(tmp_path):
    assert not extras(fused_norm(1e-5), tmp_path, inputs={"x": noise(2, 32)})


def test_set_that_gives_nan_is_left_out(tmp_path):
    model = graph("(float[n,32] x) => (float[n,32] y) { a = Sub(k, x) y = Sqrt(a) }", k=5.0)
    assert extras(model, tmp_path).keys() == {"faint"}


def test_chaotic_set_is_left_out(tmp_path):
    model = layer("q = Mul(h, h) k = Mul(q, small) y = Cos(k)", small=0.1)
    assert "loud" not in extras(model, tmp_path) and normfold.check(tmp_path, model)


def test_extra_set_does_not_widen_the_usual_limits(tmp_path):
    """Faint inputs drown in the offset, so rounding moves their outputs far more."""

    def offset(gain):
        return layer("a = Add(h, B) b = Sub(a, B) y = Mul(b, gain)", B=noise(32), gain=gain)

    assert extras(offset(1.0), tmp_path)["faint"][1] > 10
    limit = recording.read(tmp_path, offset(1.0)).about.limits["y"].plain
    assert normfold.check(tmp_path, layer("y = Identity(h)"))
    assert normfold.check(tmp_path, offset(1 + 2 * limit)).verdict == "differ"


def test_runner_tells_extra_sets_from_usual_ones():
    usual, faint = {"x": noise(2)}, {"x": noise(2) / 1000}
    runner = RecordedRunner([(usual, {}), (faint, {})], {}, "cpu", {1: Extra("faint", 7.0)})
    assert (runner.is_usual(usual), runner.slack(usual)) == (True, 1)
    assert (runner.is_usual(faint), runner.slack(faint)) == (False, 7)


@pytest.mark.parametrize("widening", [0, -1, np.inf, np.nan])
def test_impossible_widening_is_refused(widening, tmp_path):
    normfold.record(fused_norm(1e-5), tmp_path)
    path = tmp_path / "normfold.json"
    fields = json.loads(path.read_bytes())
    next(iter(fields["extra_sets"].values()))["widening"] = widening
    path.write_text(json.dumps(fields))
    with pytest.raises(normfold.InputError, match="widening"):
        normfold.check(tmp_path, fused_norm(1e-5))
