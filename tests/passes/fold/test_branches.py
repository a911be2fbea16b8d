"""Parallel linear branches of one tensor become one layer, where that is less work."""

import numpy as np
import pytest

import normfold
from tests.helpers import graph, noise, op_types, reasons, rewritten

C = 16


def conv(g, x, size=3, rank=2, outputs=C, inputs=C, dilation=1, **attributes):
    pads = attributes.pop("pads", [dilation * (size // 2)] * 2 * rank)
    return g.conv(
        x, inputs, outputs, (size,) * rank, pads=pads, dilations=[dilation] * rank, **attributes
    )


def image(g, rank=2):
    return g.Relu(g.input("N", C, *("H", "W", 5)[:rank]))


def repvgg(g, rank=2, **options):
    x = image(g, rank)
    wide, narrow = (g.bn(conv(g, x, size, rank, **options), C) for size in (3, 1))
    return g.Add(wide, narrow) if "strides" in options else g.Sum(wide, narrow, g.bn(x, C))


def mixer(g):
    x = image(g)
    difference = g.Sub(g.Add(conv(g, x, group=C), g.bn(x, C)), g.bn(x, C))
    return g.Add(x, g.Mul(difference, g.gain(C, 1, 1)))


def pooled(g, **options):
    x = image(g)
    pool = g.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4, **options)
    return g.Add(conv(g, x), pool)


def in_series(g, **first):
    x = image(g)
    return g.Add(
        conv(g, x), conv(g, conv(g, x, 1, **first), pads=[0] * 4 if "pads" in first else [1] * 4)
    )


def beside(g, first, second):
    x = image(g)
    return g.Add(conv(g, x, **first), conv(g, x, **second))


def dense(g, rank):
    x = g.input("N", "T", 64)
    return g.Add(x, g.MatMul(g.MatMul(x, g.weight(64, rank)), g.weight(rank, 64)))


def adapter(g):
    x = g.input("N", 64)
    low = g.MatMul(g.MatMul(x, g.weight(64, 4)), g.weight(4, 32))
    return g.Sub(g.Gemm(x, g.weight(32, 64), g.weight(32), transB=1, alpha=0.5), g.Mul(low, 2.0))


def padded_first(g, pads=(0, 0, 1, 1, 0, 0, 1, 1), **options):
    x = image(g)
    wide = conv(g, g.Pad(x, np.array(pads), **options), 1, outputs=2 * C)
    return g.Add(conv(g, wide, inputs=2 * C, pads=[0] * 4), conv(g, g.Identity(x), 1))


MERGED = {
    "Pad first": padded_first,
    "uneven Pad": lambda g: padded_first(g, (0, 0, 2, 0, 0, 0, 0, 2)),
    **{f"{rank}-D": lambda g, rank=rank: repvgg(g, rank) for rank in (1, 2, 3)},
    "strided": lambda g: repvgg(g, strides=[2, 2]),
    "grouped": lambda g: repvgg(g, group=2),
    "depthwise": lambda g: repvgg(g, group=C),
    "dilated": lambda g: repvgg(g, dilation=2),
    "BatchNorm after": lambda g: g.bn(repvgg(g), C),
    "scaled difference": mixer,
    "pool": lambda g: pooled(g, count_include_pad=1),
    "1×1 without bias first": lambda g: in_series(g, bias=False),
    "padded 1×1 first": lambda g: in_series(g, pads=[1] * 4),
    "other groups": lambda g: beside(g, {"group": 2}, {"group": 8}),
    "dilated within": lambda g: beside(g, {"size": 5}, {"dilation": 2}),
    "off centre": lambda g: beside(g, {"size": 5}, {"pads": [2, 0, 0, 2]}),
}


@pytest.mark.parametrize("name", MERGED)
def test_branches_become_one_conv(name):
    assert op_types(rewritten(MERGED[name]).model) == ["Relu", "Conv"]


def test_adapter_joins_its_dense_layer():
    assert op_types(rewritten(adapter).model) == ["MatMul", "Add"]


def test_float16():
    assert op_types(rewritten(repvgg, dtype=np.float16).model) == ["Relu", "Conv"]


def test_other_terms_of_the_sum_stay():
    def build(g):
        x = image(g)
        return g.Sub(g.Add(conv(g, x), g.Tanh(x)), conv(g, x, 1))

    assert op_types(rewritten(build).model).count("Conv") == 1


def read_twice(g):
    x = image(g)
    narrow = conv(g, x, 1)
    return g.Add(conv(g, x), narrow), g.Neg(narrow)


def separable(g):
    x = g.Relu(g.input("N", 8, "H", "W"))
    narrow = {"inputs": 8, "outputs": 8}
    return g.Add(x, conv(g, conv(g, x, group=8, **narrow), 1, **narrow))


def pool_beside_depthwise(g, rank, size):
    x, pads = image(g, rank), [size // 2] * 2 * rank
    pool = g.AveragePool(x, kernel_shape=[size] * rank, pads=pads, count_include_pad=1)
    return g.Add(conv(g, x, 1, rank, group=C), pool)


KEPT = {
    "mirroring Pad": lambda g: padded_first(g, mode="reflect"),
    "separable": separable,
    "wide pool": lambda g: pool_beside_depthwise(g, 2, 9),
    "3-D pool": lambda g: pool_beside_depthwise(g, 3, 3),
    "rank just below half": lambda g: dense(g, 24),
    "low rank": lambda g: dense(g, 4),
    "larger as one": lambda g: beside(g, {}, {"dilation": 3}),
    "pool that skips its padding": pooled,
    "bias before padding": in_series,
    "read twice": read_twice,
}


@pytest.mark.parametrize("name", KEPT)
def test_near_miss_stays(name):
    assert not [item for item in rewritten(KEPT[name]).report.rewrites if item.rule == "branches"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("bias before padding", "padding"),
        ("pool that skips its padding", "padding"),
        ("read twice", "activation-shared"),
        ("low rank", "no-faster-form"),
    ],
)
def test_branches_that_stay_are_a_site(name, reason):
    (site,) = rewritten(KEPT[name]).report.sites
    assert (site.kind, site.outcome, site.reason) == ("Branches", "left", reason)


def test_residual_block_is_no_site():
    def build(g):
        x = g.bn(conv(g, image(g)), C)
        inner = g.Add(x, conv(g, g.Relu(conv(g, x))))
        return g.Add(conv(g, inner, 1), conv(g, g.Relu(conv(g, inner))))

    assert reasons(rewritten(build)) == []


def test_channels_that_only_the_weights_tell():
    text = """(float[n,c,h,w] x) => (float[n,4,h,w] y) {
        a = Conv<pads=[1,1,1,1]>(x, A) b = Conv(x, B) y = Add(a, b) }"""
    model = graph(text, A=noise(4, 4, 3, 3), B=noise(4, 4, 1, 1))
    assert op_types(normfold.optimize(model, strict=True).model) == ["Conv"]


def test_skip():
    assert op_types(rewritten(repvgg, skip="branches").model).count("Conv") == 2


@pytest.mark.parametrize("seed", range(25))
def test_random_branches_keep_their_meaning(seed):
    """Unchecked, so that the check cannot hide a wrong merge."""
    rng = np.random.default_rng(seed)
    stride = int(rng.choice([1, 2]))

    def layer(g, x, stride):
        size, dilation = (int(rng.choice(choices)) for choices in ([1, 2, 3, 5], [1, 1, 2]))
        first = int(rng.integers(span := (size - 1) * dilation + 1))
        options = {"group": int(rng.choice([1, 1, 4, C])), "bias": bool(rng.integers(2))}
        pads = [first, first, span - 1 - first, span - 1 - first]
        return conv(g, x, size, dilation=dilation, pads=pads, strides=[stride] * 2, **options)

    def build(g):
        x = image(g)
        total = conv(g, x, 7, strides=[stride] * 2)
        for _ in range(3):
            y = layer(g, x, stride)
            if follower := rng.integers(3):
                y = g.bn(y, C) if follower == 1 else layer(g, y, 1)
            total = (g.Add if rng.integers(2) else g.Sub)(total, y)
        return total

    rewritten(build, check=False)
