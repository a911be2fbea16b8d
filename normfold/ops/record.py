"""What is known of one op."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:  # It imports onnx, which `--help` must not wait for.
    from normfold.ops.builder import Builder

ONNXRUNTIME_DOMAIN = "com.microsoft"
CHANNELS_LAST_DOMAIN = "com.ms.internal.nhwc"  # Standard ops, as onnxruntime writes them so.
CHANNELS_LAST_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool")


class Trait(Flag):
    """Something that an op does."""

    NONE = 0
    # What it computes.
    RESHAPE = auto()
    LAYOUT = auto()  # It gives the same elements, in any order.
    PICKS = auto()  # Each element of its result is one of its first input.
    MOVES = auto()  # Each element of its result is one of some input, or zero.
    CAST = auto()
    ARITHMETIC = auto()
    COMPARISON = auto()
    UNARY = auto()
    REDUCTION = auto()
    SUMS = auto()  # Its result grows with the length of the axes that it runs along.
    LINEAR = auto()  # A product with a weight, in any number format.
    NORM = auto()
    ATTENTION = auto()
    RECURRENT = auto()
    RANDOM = auto()
    LOOKUP = auto()  # It can pick rows from a table.
    # Number formats.
    QUANTIZED = auto()  # It reads or writes integer codes.
    QUANTIZER = auto()  # It rounds activations to codes, where a last bit can move them a step.
    INTEGER_SUMS = auto()  # It gives sums of products of codes, which are yet to be scaled.
    # How it treats a difference in its input.
    FORGETS = auto()  # It does not see some: a shift, a scale, or what lies beyond a bound.
    SATURATES = auto()  # It does not see how far below zero a number is.
    UNSAFE = auto()  # Without a guard, it makes NaN or infinity of ordinary numbers.
    VALUE_THRESHOLD = auto()  # It acts only where a value passes a number.
    SIZE_THRESHOLD = auto()  # Likewise for a size.
    COUNT_THRESHOLD = auto()  # Likewise, but only with an integer.
    BREAKS_TIES = auto()
    MAGNIFIES = auto()  # Its smallest inputs matter most.
    # Where it runs.
    FLOAT16 = auto()  # Its kernels are known to be sound in float16, with all its floats so.
    LIKE_ITS_INPUT = auto()  # Its result has the type and the rank of its first input.
    KEEPS_SHAPE = auto()  # And its sizes too.
    NO_CPU_KERNEL = auto()
    CHANNELS_LAST = auto()  # Its first input is an image that has them so.


EVERY_INPUT = range(1 << 31)

Expansion: TypeAlias = Callable[["Builder"], Sequence[Any]]
"""Gives each output in standard ops, or None for one that it cannot give."""


@dataclass(frozen=True)
class Op:
    """The record of an op. One that the table lacks has this, with nothing filled in."""

    traits: Trait = Trait.NONE
    norm: str = ""  # The kind of norm that it is, as reports name it.
    epsilon: float | None = None  # The default of its attribute.
    bounds: tuple[float, float] | None = None  # Of its result.
    scaled: Container[int] = ()  # The inputs for which f(k·x) = k·f(x), with k > 0.
    exact: Container[int] = ()  # Those that it rounds or compares, or takes as positions or phases.
    sizes: Container[int] = ()  # Those whose values say how long to make its result.
    weights: tuple[int, int] | None = None  # The inputs that scale and that shift its result.
    bias: int | None = None  # The input that it adds first, for the layer before it.
    output_scale: int | None = None  # The input that is the scale of the codes that it gives.
    weight_codes: tuple[int, int] | None = None  # The inputs that are a weight and its zero point.
    bits: int = 0  # Of its packed weights, unless it says so itself.
    size_axis: int = 1  # The axis that its size thresholds are about, unless it names one.
    state: Mapping[int, int] = field(default_factory=dict)  # The input that an output carries on.
    tables: Sequence[int] = ()  # The inputs of which it reads the rows for its positions.
    expansion: Expansion | None = None

    def __contains__(self, traits: Trait) -> bool:
        """Whether it has any of them."""
        return bool(self.traits & traits)
