"""The affines behind the Slices and Gathers of one tensor fold in one rewrite."""

import numpy as np
import pytest

import normfold
from normfold.analysis.affine import crossings
from tests.helpers import case_of, op_types, reasons, rewritten

COUNT, BN = 12, "BatchNormalization"


def channels(g, x, *bounds):
    start, stop, *step = (np.array([bound]) for bound in bounds)
    return g.Slice(x, start, stop, np.array([1]), *step)


def layer(g, count):
    return g.conv(g.input("N", 3, "H", "W"), 3, 2 * count)


def slices(g, x, count):
    return [channels(g, x, 2 * at, 2 * at + 2) for at in range(count)]


def peeled(g, x, count):
    parts = []
    for _ in range(count - 1):
        parts.append(channels(g, x, 0, 2))
        x = channels(g, x, 2, 2 * count)
    return [*parts, x]


CUTS = {
    "Slices": slices,
    "strided": lambda g, x, n: [channels(g, x, at, 2 * n, n) for at in reversed(range(n))],
    "Gathers": lambda g, x, n: [g.Gather(x, np.array([-1 - at, at]), axis=1) for at in range(n)],
    "Slices of Slices": peeled,
    "turned": lambda g, x, n: [g.Transpose(part, perm=[0, 1, 3, 2]) for part in slices(g, x, n)],
}


@pytest.mark.parametrize("name", CUTS)
def test_all_parts_fold_in_one_rewrite(name):
    result = rewritten(lambda g: [g.bn(x, 2) for x in CUTS[name](g, layer(g, COUNT), COUNT)])
    assert len(result.report.rewrites) == 1 and BN not in op_types(result.model)


def test_parts_that_overlap_stay_and_hold_no_other_back():
    def build(g):
        x = layer(g, COUNT)
        return [g.bn(part, 2) for part in (*slices(g, x, COUNT), channels(g, x, 1, 3))]

    result = rewritten(build)
    assert len(result.report.rewrites) == 1 and reasons(result) == ["activation-shared"] * 3


def test_part_that_cannot_cross_holds_no_other_back():
    def build(g):
        parts = slices(g, g.MaxPool(layer(g, COUNT), kernel_shape=[2, 2]), COUNT)
        return [g.Mul(x, abs(g.gain(2, 1, 1)) * (-1) ** at) for at, x in enumerate(parts)]

    result = rewritten(build, fold_scales=True)
    assert len(result.report.rewrites) == 1 and op_types(result.model).count("Mul") == COUNT // 2


def test_part_whose_mean_cancels_its_bias_passes_the_check():
    def build(g):
        first, second = slices(g, g.conv(g.input("N", 3, "H", "W"), 3, 4, bias=False), 2)
        scale, _, _, variance = g.stats(2)
        mean = np.float32([7.3, 9.1])
        bias = mean * scale / np.sqrt(variance + np.float32(1e-5))
        return g.bn(first, 2), g.BatchNormalization(second, scale, bias, mean, variance)

    result = normfold.optimize(case_of(build).model)
    assert BN not in op_types(result.model)


@pytest.mark.parametrize("kind", ["folds", "blocked", "other reader", "skipped"])
def test_each_slice_is_looked_at_only_a_few_times(kind, monkeypatch):
    count, looks, picked_channels = 60, [], crossings.picked_channels

    def build(g):
        x = g.Tanh(layer(g, count)) if kind == "blocked" else layer(g, count)
        parts = [g.bn(part, 2) for part in slices(g, x, count)]
        return [*parts, g.Neg(x)] if kind == "other reader" else parts

    def counted(*arguments):
        looks.append(arguments)
        return picked_channels(*arguments)

    monkeypatch.setattr(crossings, "picked_channels", counted)
    normfold.optimize(case_of(build).model, check=False, skip="fold" if kind == "skipped" else ())
    assert len(looks) < 8 * count
