"""Arithmetic whose meaning hangs on its rounding stays as it is written."""

import random

import numpy as np
import pytest

import normfold
from tests.cases.builder import ints, standardize
from tests.helpers import TARGETS, case_of, op_types, rewritten, run

ROUND = (3.0, 7.0, 0.1, 255.0, 127.5, 16000.0, 22050.0)


def optimized(build, **options):
    return normfold.optimize(case_of(build).model, **options).model


def test_guard_in_a_divisor_survives():
    model = optimized(lambda g: g.Div(x := g.input("N"), g.Add(g.Sub(x, 1.0), 1e-8)))
    np.testing.assert_allclose(run(model, x=np.float32([1, 5]))[0], [1e8, 1.25], rtol=1e-6)


def test_count_of_samples_stays_exact():
    model = optimized(lambda g: g.Ceil(g.Div(g.Mul(g.input("N"), 16000.0), 22050.0)))
    assert run(model, x=np.float32([22050, 44100]))[0].tolist() == [16000, 32000]


def arithmetic(g, rng):
    """Round numbers and a hand-set filter on exact values, which end in a step or a pole."""

    def number():
        return rng.choice((rng.choice(ROUND), np.reshape(rng.sample(ROUND, 3), (3, 1))))

    steps = (
        lambda y: g.Mul(y, number()),
        lambda y: g.Div(y, number()),
        lambda y: g.Sub(y, number()),
        lambda y: g.Conv(y, np.ones((3, 1, 3)), group=3, pads=[1, 1]),
        lambda y: g.Clip(y, 0.0, 255.0),
    )
    ends = (
        g.Floor,
        g.Ceil,
        g.Round,
        lambda y: g.Cast(y, to=7),
        lambda y: g.Equal(y, 1.0),
        lambda y: g.Reciprocal(g.Add(y, 1e-8)),
        lambda y: g.Log(g.Abs(y)),
    )
    y = g.input("N", 3, "W")
    for _ in range(5):
        y = rng.choice(steps)(y)
    return rng.choice(ends)(y)


@pytest.mark.parametrize("seed", range(80))
def test_exact_values_give_the_same_bits(seed):
    model = case_of(lambda g: arithmetic(g, random.Random(seed))).model
    result = normfold.optimize(model, target=TARGETS[seed % 2], check=False).model
    x = np.tile(np.arange(23000, dtype=np.float32), (1, 3, 1))
    np.testing.assert_array_equal(run(result, x=x)[0], run(model, x=x)[0])


@pytest.mark.parametrize(("is_trained", "ops"), [(True, []), (False, ["Div"])])
def test_only_a_trained_layer_takes_in_a_factor_before_a_step(is_trained, ops):
    def build(g):
        weight = g.weight(3, 3, 3) if is_trained else np.ones((3, 3, 3))
        return g.Floor(g.Div(g.Conv(g.input("N", 3, "W"), weight), 9.0))

    assert op_types(optimized(build, check=False)) == ["Conv", *ops, "Floor"]


def test_pixels_still_fold_into_a_trained_layer_before_a_step():
    def build(g):
        return g.Round(g.conv(g.Div(g.input("N", 3, 6, 6), 255.0), 3, 4))

    assert op_types(optimized(build, check=False)) == ["Conv", "Round"]


@pytest.mark.parametrize(
    ("tail", "ops"),
    [
        (lambda g, y: g.Add(y, 1e-8), ["Add"]),
        (lambda g, y: g.Reciprocal(g.Add(y, 1e-3)), ["Add", "Reciprocal"]),
        (lambda g, y: g.Tanh(g.Add(y, 1e-3)), ["Tanh"]),
        (lambda g, y: g.Tanh(g.Add(y, 3.470043e-5)), ["Tanh"]),
    ],
    ids=["tiny", "before a pole", "a bias", "a learned bias"],
)
def test_guard_enters_no_bias(tail, ops):
    def after_gemm(g):
        return tail(g, g.Gemm(g.input("N", 4), g.weight(4, 4), g.weight(4)))

    def after_norm(g):
        return tail(g, g.affine(standardize(g, g.input("N", 4)), 4))

    assert op_types(optimized(after_gemm, check=False)) == ["Gemm", *ops]
    assert op_types(optimized(after_norm, check=False)) == ["LayerNormalization", *ops]


def test_small_shift_is_not_merged_into_a_large_one():
    def build(g):
        return g.Add(g.Sub(g.Mul(g.input("N", 4, 3), g.gain(4, 1)), 200.0), 1e-3)

    assert op_types(rewritten(build).model) == ["BatchNormalization", "Add"]


def test_arithmetic_with_no_linear_op_to_enter_stays():
    assert rewritten(lambda g: g.Div(g.Mul(g.input("N", 4), 3.0), 7.0)).report.rewrites == []


@pytest.mark.parametrize("is_before", [True, False])
@pytest.mark.parametrize("length", ["W", 5])
def test_shift_crosses_no_mean_that_may_be_of_nothing(length, is_before):
    def build(g):
        x = g.input("N", length, 8)
        if is_before:
            mean = g.mean(g.affine(g.Relu(x), 8), [1], keepdims=0)
            return g.Gemm(mean, g.weight(8, 8), g.weight(8))
        return g.bn(g.mean(g.Add(g.MatMul(x, g.weight(8, 8)), g.weight(8)), [1], keepdims=0), 8)

    model, result = case_of(build).model, optimized(build)
    x = np.ones((2, 0 if length == "W" else length, 8), np.float32)
    np.testing.assert_allclose(run(result, x=x)[0], run(model, x=x)[0], rtol=1e-5, atol=1e-5)
    if length != "W":
        assert len(op_types(result)) == 3


@pytest.mark.parametrize("options", [{}, {"pads": [1] * 4}, {"kernel": (1, 1)}])
def test_shift_crosses_the_mean_of_a_convolved_image(options):
    def build(g):
        y = g.bn(g.Relu(g.conv(g.input("N", 3, "H", "W"), 3, 4, **options)), 4)
        return g.Gemm(g.mean(y, [2, 3], keepdims=0), g.weight(4, 4), g.weight(4))

    assert op_types(optimized(build)) == ["Conv", "Relu", "ReduceMean", "Gemm"]


def tenth_of_sum(g, y):
    """Ten ones give exactly 1 as written, and more once the divisor is in the weight."""
    return g.Div(g.MatMul(y, np.ones((10, 1))), 10.0)


@pytest.mark.parametrize(
    ("middle", "is_exact"),
    [
        (lambda g, y: g.Add(g.Relu(y), 1.0), True),
        (lambda g, y: g.Exp(g.Neg(g.Relu(y))), True),
        (lambda g, y: g.Add(g.Trilu(y), 1.0), True),
        (lambda g, y: g.Add(g.Mul(y, g.Cast(g.Less(y, 0.0), to=1)), 1.0), True),
        (lambda g, y: g.Where(g.Less(y, 0.0), y, 1.0), True),
        (lambda g, y: g.Pad(y, ints(1, 0, 0, 0), 1.0), True),
        (lambda g, y: g.Concat(y, np.ones((1, 10)), axis=0), True),
        (lambda g, y: g.Concat("x", g.weight(1, 10), axis=0), True),
        (lambda g, y: g.Relu(y), False),
        (lambda g, y: g.Add(g.Relu(y), y), False),
        (lambda g, y: g.Where(g.Less(y, 0.0), y, 0.0), False),
        (lambda g, y: g.Pad(y, ints(1, 0, 0, 0), mode="edge"), False),
        (lambda g, y: g.Concat(y, g.weight(1, 10), axis=0), False),
    ],
)
def test_exact_values_arise_again_behind_a_trained_weight(middle, is_exact):
    def build(g):
        return g.Ceil(tenth_of_sum(g, middle(g, g.MatMul(g.input("N", 10), g.weight(10, 10)))))

    assert ("Div" in op_types(optimized(build, check=False))) == is_exact


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize(
    "end",
    [
        lambda g, y: g.ArgMax(y, axis=1),
        lambda g, y: g.ArgMin(y, axis=1),
        lambda g, y: g.TopK(y, ints(2), out=2)[1],
        lambda g, y: g.Hardmax(y),
        lambda g, y: g.Acos(y),
        lambda g, y: g.Asin(y),
        lambda g, y: g.Acosh(y),
        lambda g, y: g.Atanh(y),
        lambda g, y: g.Pow(y, 2.2),
        lambda g, y: g.Floor(g.SequenceAt(g.SplitToSequence(y, axis=1), np.array(0, np.int64))),
        lambda g, y: g.Floor(g.ConcatFromSequence(g.SequenceConstruct(y), axis=0)),
    ],
)
def test_exact_values_reach_ties_edges_and_sequences_as_written(end, is_trained):
    def build(g):
        weight = g.weight(10, 4) if is_trained else np.tri(10, 4)
        return end(g, g.Div(g.MatMul(g.input("N", 10), weight), 10.0))

    assert ("Div" in op_types(optimized(build, check=False))) != is_trained


def test_trained_segmenter_keeps_its_folds():
    def build(g):
        y = g.Relu(g.bn(g.conv(g.Div(g.input("N", 3, "H", "W"), 255.0), 3, 4), 4))
        return g.ArgMax(g.Mul(g.Relu(g.bn(g.conv(y, 4, 2), 2)), 0.3), axis=1)

    assert op_types(optimized(build, check=False)) == ["Conv", "Relu", "Conv", "Relu", "ArgMax"]


def gaussian(width, sigma):
    bell = np.exp(-((np.arange(width) - width // 2) ** 2) / (2 * sigma**2))
    return np.outer(bell, bell) / bell.sum() ** 2


@pytest.mark.parametrize(
    ("kernel", "is_written"),
    [
        (lambda g: np.tile(gaussian(5, 1), (3, 1, 1, 1)), True),
        (lambda g: np.stack([gaussian(21, sigma) for sigma in (2, 3, 4)])[:, None], True),
        (lambda g: np.tile(np.exp(-np.arange(9) / 3), (3, 1, 1, 1)), True),
        (lambda g: g.weight(3, 1, 5, 5), False),
        (lambda g: np.round(g.weight(3, 1, 9, 9) * 6) / 7, False),
    ],
    ids=["gaussian", "three gaussians", "repeated decay", "trained", "trained and quantized"],
)
def test_kernel_from_a_formula_is_not_trained(kernel, is_written):
    def build(g):
        blurred = g.Conv(g.Div(g.input("N", 3, 24, 24), 255.0), kernel(g), group=3)
        return g.Cast(g.Mul(blurred, 255.0), to=2)

    kept = ["Div", "Conv", "Mul"] if is_written else ["Conv"]
    assert op_types(optimized(build, check=False)) == [*kept, "Cast"]
