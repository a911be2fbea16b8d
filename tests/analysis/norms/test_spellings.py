"""Random spellings in random layouts must fuse; one wrong step must never change the meaning."""

import math
import random

import pytest
from onnx import TensorProto, helper

import normfold
from tests.cases import extremes
from tests.cases.builder import ints
from tests.helpers import PRIMITIVES, TARGETS, case_of, op_types, optimized

MUTATIONS = ("exponent", "outside", "axes", "reversed", "other mean", "floor", "count", "no root")
# The input's shape, the view in which it is reduced, the axes reduced, and the parameters' shape.
LAYOUTS = {
    "last": (("N", "T", 8), None, (-1,), (8,)),
    "matrix": (("N", 12), None, (1,), (12,)),
    "last two": (("N", 3, 4, 6), None, (2, 3), (4, 6)),
    "channels first": (("N", 6, "H", "W"), None, (1,), (6, 1, 1)),
    "any width": (("N", "W"), None, (1,), (1,)),
    "square": ((6, 6, 6), None, (1,), (6, 1)),
    "instance": (("N", 4, "H", "W"), None, (2, 3), (1, 4, 1, 1)),
    "instance, NHWC": (("N", "H", "W", 4), None, (1, 2), (4,)),
    "instance, 1-D": ((1, 4, "W"), None, (2,), (4, 1)),
    "groups": (("N", 6, "H", "W"), (0, 2, -1), (2,), (6, 1, 1)),
    "groups, rank 5": (("N", 6, 4, 5), (-1, 3, 2, 4, 5), (2, 3, 4), (1, 6, 1, 1)),
    "groups, NHWC": (("N", "H", "W", 6), (0, 0, 0, 2, 3), (1, 2, 4), (6,)),
    "groups, flat NHWC": (("N", 4, 5, 6), (0, -1, 3, 2), (1, 3), (6,)),
    "one group": (("N", 4, "H", "W"), None, (1, 2, 3), (4, 1, 1)),
    "heads": (("N", "T", 16), (0, 0, 2, 8), (-1,), (16,)),
    "batch": (("N", 4, "H", "W"), None, (0, 2, 3), (4, 1, 1)),
}


class Speller:
    def __init__(self, g, seed, mutation=None):
        self.g, self.random, self.mutation = g, random.Random(seed), mutation
        self.shape, self.view, self.axes, self.parameters = LAYOUTS[
            self.random.choice(list(LAYOUTS))
        ]
        self.centred = self.random.random() < 0.7

    def pick(self, *ways):
        return self.random.choice(ways)()

    def either_order(self, op, a, b):
        return self.pick(lambda: op(a, b), lambda: op(b, a))

    def reduce(self, op, x, axes, keep=1):
        if op != "ReduceSum" and self.g.opset < 18:
            return getattr(self.g, op)(x, axes=axes, keepdims=keep)
        given = self.pick(lambda: ints(*axes), lambda: self.g.Reshape(ints(*axes), ints(-1)))
        return getattr(self.g, op)(x, given, keepdims=keep)

    def count(self):
        g, lengths = self.g, [(self.view or self.shape)[axis] for axis in self.axes]
        if all(isinstance(length, int) and length > 0 for length in lengths):
            return float(math.prod(lengths) - (self.mutation == "count"))
        return g.Cast(g.ReduceProd(g.Gather(g.Shape(self.x), ints(*self.axes))), to=1)

    def mean(self, x, axes=None):
        g, axes = self.g, axes or self.axes

        def one_by_one():
            result = x
            for axis in axes:
                result = self.reduce("ReduceMean", result, (axis,))
            return result

        return self.pick(
            lambda: self.reduce("ReduceMean", x, axes),
            lambda: g.Unsqueeze(self.reduce("ReduceMean", x, axes, keep=0), ints(*axes)),
            lambda: g.Div(self.reduce("ReduceSum", x, axes), self.count()),
            lambda: self.either_order(
                g.Mul, self.reduce("ReduceSum", x, axes), g.Reciprocal(self.count())
            ),
            lambda: self.reduce("ReduceSum", g.Div(x, self.count()), axes),
            one_by_one,
        )

    def centre(self):
        g, x = self.g, self.x
        mean = self.mean(
            g.Tanh(x) if self.mutation == "other mean" else x, (0,) * (self.mutation == "axes")
        )
        if self.mutation == "reversed":
            return g.Sub(mean, x)
        return self.pick(
            lambda: g.Sub(x, mean),
            lambda: self.either_order(g.Add, x, g.Neg(mean)),
            lambda: g.Sub(x, g.Expand(mean, g.Shape(x))),
        )

    def mean_square(self, x):
        g = self.g
        if self.mutation == "exponent":
            return self.mean(g.Pow(x, 4.0))
        return self.pick(
            lambda: self.mean(g.Mul(x, x)),
            lambda: self.mean(g.Pow(x, 2.0)),
            lambda: self.mean(g.Pow(g.Abs(x), ints(2))),
            lambda: g.Div(self.reduce("ReduceSumSquare", x, self.axes), self.count()),
            lambda: g.Div(g.Pow(self.reduce("ReduceL2", x, self.axes), 2.0), self.count()),
        )

    def variance(self, c):
        g = self.g

        def by_moments(x):
            mean = self.mean(x)
            return g.Sub(
                self.mean_square(x), self.pick(lambda: g.Mul(mean, mean), lambda: g.Pow(mean, 2.0))
            )

        v = self.pick(
            lambda: self.mean_square(c),
            lambda: self.mean_square(self.centre()),
            lambda: self.mean(g.Mul(c, self.centre())),
            lambda: by_moments(self.x),
            lambda: by_moments(c),
        )
        clamps = (lambda: g.Relu(v), lambda: self.either_order(g.Max, v, 0.0), lambda: g.Abs(v))
        v = self.pick(*clamps) if self.mutation or self.random.random() < 0.4 else v
        return self.pick(lambda: v, lambda: v, lambda: g.Mul(v, 8 / 7))

    def inverse(self, v):
        g, epsilon = self.g, self.random.choice((1e-3, 1e-5, 1e-6))
        if self.mutation == "outside":
            return g.Reciprocal(g.Add(g.Sqrt(v), 1e-2))
        padded = (
            g.Max(v, 1e-3) if self.mutation == "floor" else self.either_order(g.Add, v, epsilon)
        )
        if self.mutation == "no root":
            return g.Reciprocal(g.Pow(g.Sqrt(padded), 2.0))
        return self.pick(
            lambda: g.Reciprocal(g.Sqrt(padded)),
            lambda: g.Div(1.0, g.Sqrt(padded)),
            lambda: g.Pow(padded, -0.5),
            lambda: g.Sqrt(g.Reciprocal(padded)),
            lambda: g.Pow(g.Pow(padded, 0.5), -1.0),
        )

    def build(self):
        g = self.g
        given = self.pick(
            lambda: g.input(*self.shape), lambda: g.Mul(x := g.input(*self.shape), g.Sigmoid(x))
        )
        x = self.x = g.Reshape(given, ints(*self.view)) if self.view else given
        c = self.centre() if self.centred else x
        inverse = self.inverse(self.variance(c) if self.centred else self.mean_square(x))
        gain = self.pick(
            lambda: g.gain(*self.parameters),
            lambda: g.Add(1.0, g.weight(*self.parameters)),
            lambda: 1.7,
            lambda: None,
        )
        if gain is not None and not self.view and self.random.random() < 0.4:
            inverse, gain = self.either_order(g.Mul, inverse, gain), None
        if self.centred and not self.mutation and self.random.random() < 0.25:
            y = g.Sub(g.Mul(x, inverse), g.Mul(self.mean(x), inverse))
        else:
            y = self.either_order(g.Mul, c, inverse)
        y = g.Reshape(y, g.Shape(given)) if self.view else y
        y = y if gain is None else self.either_order(g.Mul, y, gain)
        y = self.pick(lambda: y, lambda: self.either_order(g.Add, y, g.weight(*self.parameters)))
        g.nodes = needed(g.nodes, y)
        return helper.make_tensor_value_info(y, TensorProto.FLOAT, self.shape)


def needed(nodes, output):
    """Without the nodes of spellings that were begun and not picked."""
    names, kept = {output}, []
    for node in reversed(nodes):
        if names.intersection(node.output):
            names.update(node.input)
            kept.insert(0, node)
    return kept


def spelled(seed, mutation=None):
    opset = random.Random(-seed).choice((13, 17, 18, 21, 23))
    return case_of(lambda g: Speller(g, seed, mutation).build(), f"seed {seed}", opset=opset)


@pytest.mark.parametrize("seed", range(200))
def test_every_spelling_fuses(seed):
    target = TARGETS[seed % 2]
    ops = op_types(optimized(spelled(seed), target=target, check=seed % 5 == 0).model)
    assert not PRIMITIVES & set(ops)
    assert sum(op.endswith("Normalization") and op != "BatchNormalization" for op in ops) == 1


@pytest.mark.parametrize("seed", range(160))
def test_a_near_miss_keeps_its_meaning_even_unchecked(seed):
    mutation = MUTATIONS[seed % len(MUTATIONS)]
    ops = op_types(
        optimized(spelled(seed, mutation), target=TARGETS[seed // 8 % 2], check=False).model
    )
    if mutation in ("outside", "floor", "no root"):
        assert not any(op.endswith("Normalization") and op != "BatchNormalization" for op in ops)


@pytest.mark.parametrize("seed", range(120))
def test_fused_form_holds_wherever_the_primitives_do(seed):
    model = spelled(seed).model
    model = extremes.with_stale_shapes(model) if seed % 3 == 0 else model
    result = normfold.optimize(model, check=False)
    assert result.report.rewrites and extremes.errors(model, result.model) == []
