"""A case is a graph, its feeds, and what must have become of it. A trap must keep its meaning."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx

from tests.cases.builder import BN, Builder


@dataclass(frozen=True)
class Expect:
    """Op types that must be gone, and exact op counts; subgraphs and functions included."""

    absent: tuple[str, ...] = ()
    present: dict[str, int] = field(default_factory=dict)
    together: dict[tuple[str, ...], int] = field(default_factory=dict)  # Where targets differ.


@dataclass(frozen=True)
class Case:
    name: str
    kind: str  # "fold", "fuse", "train" or "trap"
    doc: str
    model: onnx.ModelProto = field(repr=False)
    feeds: list[dict[str, np.ndarray]] = field(repr=False)
    expect: Expect
    reference: onnx.ModelProto | None = field(default=None, repr=False)  # Eval-mode answer.

    def copy(self) -> onnx.ModelProto:
        """A copy of the model that an optimizer may modify in place."""
        return onnx.ModelProto.FromString(self.model.SerializeToString())


REGISTRY: dict[str, Callable[[], Case]] = {}


def register(kind: str, expect: Expect, **options):
    def decorate(function):
        def build(training: bool):
            g = Builder(function.__name__, **options)
            g.training = training
            return g.model(function(g)), g.feeds

        def make() -> Case:
            model, feeds = build(training=True)
            reference = build(training=False)[0] if kind == "train" else None
            return Case(function.__name__, kind, function.__doc__, model, feeds, expect, reference)

        REGISTRY[function.__name__] = make
        return function

    return decorate


def fold(present=None, absent=(), **options):
    return register("fold", Expect((BN, *absent), present or {}), **options)


def fuse(op_type: str, count: int = 1, absent=(), **options):
    statistics = ("ReduceMean", "ReduceSum", "Pow", "Sqrt", "Reciprocal", "Div", "Sub")
    return register("fuse", Expect((*statistics, *absent), {op_type: count}), **options)


def train(present=None, **options):
    return register("train", Expect((BN, "Dropout"), present or {}), **options)


def trap(*ops: str, **options):
    """`ops` names those that the result must have, as often as it must, under any target."""
    return register("trap", Expect(present=dict(Counter(ops))), **options)
