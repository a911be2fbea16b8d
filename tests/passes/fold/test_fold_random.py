"""Random graphs of linear ops, layout ops, branches and affines."""

import random
from collections import Counter

import numpy as np
import pytest

from tests.cases.builder import ints
from tests.helpers import TARGETS, case_of, op_types, optimized


class Grower:
    """Each step takes a tensor and its shape, and returns a new pair; None if it cannot."""

    def __init__(self, g, seed):
        self.g, self.random = g, random.Random(seed)
        self.taps = []

    def affine(self, x, shape):
        g, axis = self.g, self.random.choice((1, 1, 1, -1, None))
        dims = () if axis is None else (shape[axis], *[1] * (len(shape) - 1 - axis % len(shape)))
        gain = (
            self.random.choice((g.gain(*dims), abs(g.gain(*dims))))
            if dims
            else self.random.choice((0.7, -1.3))
        )
        shift = g.weight(*dims)
        ways = (
            lambda: g.Mul(x, gain),
            lambda: g.Div(x, gain),
            lambda: g.Add(shift, x),
            lambda: g.Sub(shift, x),
            lambda: g.Sub(g.Mul(gain, x), shift),
            lambda: g.bn(x, shape[1]),
        )
        return self.random.choice(ways)(), shape

    def linear(self, x, shape):
        g, width = self.g, self.random.choice((2, 4, 6))
        bias = [g.weight(width)] * self.random.randrange(2)
        if len(shape) == 2 and self.random.random() < 0.6:
            flipped = self.random.randrange(2)
            weight = g.weight(*(shape[1], width)[:: -1 if flipped else 1])
            return g.Gemm(x, weight, *bias, transB=flipped, alpha=0.8, beta=1.5), (shape[0], width)
        if len(shape) == 2 or self.random.random() < 0.25:
            return g.MatMul(x, g.weight(shape[-1], width) / 2), (*shape[:-1], width)
        group, rank = self.random.choice((1, 2)) if shape[1] % 2 == 0 else 1, len(shape) - 2
        kernel = self.random.choice((1, 3))
        if self.random.random() < 0.25:
            weight = g.weight(shape[1], width // group, *[kernel] * rank) / kernel
            y = g.ConvTranspose(x, weight, *bias, group=group, pads=[kernel // 2] * 2 * rank)
            return y, (shape[0], width, *shape[2:])
        pad = kernel // 2 if min(shape[2:]) < 4 else self.random.randrange(2)
        weight = g.weight(width, shape[1] // group, *[kernel] * rank) / kernel
        spatial = (size + 2 * pad - kernel + 1 for size in shape[2:])
        return g.Conv(x, weight, *bias, group=group, pads=[pad] * 2 * rank), (
            shape[0],
            width,
            *spatial,
        )

    def layout(self, x, shape):
        g, order = self.g, self.random.sample(range(len(shape)), len(shape))
        merged = (shape[0], -1, *shape[3:])
        ways = [
            lambda: (g.Transpose(x, perm=order), tuple(shape[axis] for axis in order)),
            lambda: (g.Flatten(x), (shape[0], int(np.prod(shape[1:])))),
            lambda: (g.Reshape(x, ints(*merged)), np.empty(shape).reshape(merged).shape),
            lambda: (g.Reshape(x, ints(*shape[::-1])), shape[::-1]),
        ]
        if len(shape) < 4:
            ways.append(lambda: (g.Unsqueeze(x, ints(-1)), (*shape, 1)))
        return self.random.choice(ways)()

    def pool(self, x, shape):
        g, rank = self.g, len(shape) - 2
        if not rank:
            return None
        window = {"kernel_shape": [3] * rank, "pads": [1] * 2 * rank}
        grown = (*shape[:-1], shape[-1] + 2)
        pads = ints(*[0] * (rank + 1), 1, *[0] * (rank + 1), 1)
        ways = (
            lambda: (g.MaxPool(x, **window), shape),
            lambda: (g.AveragePool(x, count_include_pad=self.random.randrange(2), **window), shape),
            lambda: (g.GlobalAveragePool(x), (*shape[:2], *[1] * rank)),
            lambda: (g.ReduceMean(x, axes=[2], keepdims=0), (*shape[:2], *shape[3:])),
            lambda: (g.Pad(x, pads, mode=self.random.choice(("constant", "edge"))), grown),
            lambda: (
                g.Resize(x, "", np.array([1.0] * (rank + 1) + [2.0])),
                (*shape[:-1], 2 * shape[-1]),
            ),
        )
        return self.random.choice(ways)()

    def pick(self, x, shape):
        g, axis = self.g, self.random.randrange(len(shape))
        length = shape[axis]
        indices = [self.random.randrange(-length, length) for _ in range(2)]
        repeats = [1 + (index == axis) for index in range(len(shape))]

        def sized(size):
            return (*shape[:axis], size, *shape[axis + 1 :])

        ways = [
            lambda: (g.Gather(x, ints(*indices), axis=axis), sized(2)),
            lambda: (g.Slice(x, ints(-1), ints(-9999), ints(axis), ints(-1)), shape),
            lambda: (
                g.Slice(x, ints(0), ints(9999), ints(axis), ints(2)),
                sized((length + 1) // 2),
            ),
            lambda: (g.Tile(x, ints(*repeats)), sized(2 * length)),
            lambda: (g.Neg(x), shape),
        ]
        if len(shape) > 2:
            ways.append(
                lambda: (g.Gather(x, np.int64(0), axis=axis), shape[:axis] + shape[axis + 1 :])
            )
        if len(shape) == 4 and shape[1] % 4 == 0:
            grown = (shape[0], shape[1] // 4, 2 * shape[2], 2 * shape[3])
            mode = self.random.choice(("DCR", "CRD"))
            ways += [lambda: (g.DepthToSpace(x, blocksize=2, mode=mode), grown)] * 2
        if len(shape) == 4 and shape[2] % 2 == shape[3] % 2 == 0:
            shrunk = (shape[0], 4 * shape[1], shape[2] // 2, shape[3] // 2)
            ways += [lambda: (g.SpaceToDepth(x, blocksize=2), shrunk)] * 2
        return self.random.choice(ways)()

    def activation(self, x, shape):
        g = self.g
        ways = (g.Relu, g.LeakyRelu, g.Tanh, lambda y: g.Clip(y, 0.0, 6.0))
        return self.random.choice(ways)(x), shape

    def branch(self, x, shape):
        g = self.g
        (a, first), (b, second) = (self.grow(x, shape, (self.linear, self.affine), 2) for _ in "ab")
        if first == second:
            return self.random.choice((g.Add, g.Sub, g.Mul, g.Max, g.Mean))(a, b), first
        if first[2:] == second[2:]:
            return g.Concat(a, b, axis=1), (first[0], first[1] + second[1], *first[2:])
        self.taps.append(b)
        return a, first

    def split(self, x, shape):
        if shape[1] < 2:
            return None
        first, rest = self.g.Split(x, ints(1, shape[1] - 1), axis=1, out=2)
        self.taps.append(
            self.grow(first, (shape[0], 1, *shape[2:]), (self.linear, self.affine), 1)[0]
        )
        return rest, (shape[0], shape[1] - 1, *shape[2:])

    def grow(self, x, shape, steps, count):
        for _ in range(count):
            x, shape = self.random.choice(steps)(x, shape) or (x, shape)
        return x, shape

    def build(self):
        shape = self.random.choice(((2, 4, 6, 6), (4, 4, 4, 4), (2, 4, 7), (3, 4)))
        steps = (
            *[self.affine] * 4,
            *[self.linear] * 3,
            self.layout,
            self.pool,
            self.pick,
            self.activation,
            self.branch,
            self.split,
        )
        x = self.g.input(*shape)
        for _ in range(9):
            x, shape = self.grow(x, shape, steps, 1)
            self.taps += [x] * (self.random.random() < 0.05)
        # y + √(1 + y²) keeps all of y, and is never all zero, which no relative error would suit.
        return [self.g.Exp(self.g.Asinh(y)) for y in (x, *self.taps)]


def missed_folds(model):
    """The BatchNorms and scalar factors that still come straight after a Conv or a Gemm."""
    graph = model.graph
    linear = {node.output[0] for node in graph.node if node.op_type in ("Conv", "Gemm")}
    reads = Counter(name for node in graph.node for name in node.input)
    scalars = {tensor.name for tensor in graph.initializer if not tensor.dims}
    return [
        node.op_type
        for node in graph.node
        if any(name in linear and reads[name] == 1 for name in node.input)
        if node.op_type == "BatchNormalization"
        or (node.op_type in ("Mul", "Div") and scalars.intersection(node.input))
    ]


def grown(seed):
    return case_of(lambda g: Grower(g, seed).build(), f"seed {seed}")


@pytest.mark.parametrize("seed", range(300))
def test_random_graph_keeps_its_meaning_and_is_folded(seed):
    case = grown(seed)
    result = optimized(case, target=TARGETS[seed % 2], check=seed % 10 < 2)
    assert len(op_types(result.model)) <= len(op_types(case.model))
    assert missed_folds(result.model) == []


def test_many_random_graphs_have_something_to_fold():
    assert sum(bool(missed_folds(grown(seed).model)) for seed in range(300)) > 25
