"""Variants of a model differ from it by rounding alone."""

import numpy as np

from normfold.io.load import load
from normfold.runners import rounding
from tests.helpers import graph, noise, run


def test_a_long_sum_is_shaken_unless_it_counts():
    text = """(float[64,n] x, int64[64,n] mask) => (float[64,1] y, int64[64,1] count) {
        y = ReduceSum(x, one) count = ReduceSum(mask, one) }"""
    model = graph(text, one=[1])
    feeds = {"x": noise(64, 9000), "mask": np.ones((64, 9000), np.int64)}
    shaken = rounding.with_shaken_sums(load(model)).proto
    (y, count), (moved, own_count) = run(model, **feeds), run(shaken, **feeds)
    assert np.array_equal(count, own_count) and not np.array_equal(y, moved)
    np.testing.assert_allclose(moved, y, rtol=1e-5)
