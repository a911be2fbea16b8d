"""What norm kernels need around them to take all that the primitives take."""

import numpy as np

from normfold.graph.patch import Operand, Step, ints, make


def without_empty_sets(x: Operand, first_axis: int) -> Operand:
    """The same tensor; but if an axis from `first_axis` on is empty, one with no rows instead.

    On a set of no elements, LayerNormalization fails and InstanceNormalization kills the process.
    """
    inner = make("Max", make("Shape", x, start=first_axis), ints([1]))
    return make("Reshape", x, make("Concat", ints([-1]), inner, axis=0))


def shaped_like(y: Operand, x: Operand) -> Operand:
    return make("Reshape", y, make("Shape", x), allowzero=1)


def less_first_element(x: Operand, rank: int, channels: int, groups: int) -> Operand:
    """Each channel, or each group of them, less its first element, which changes no norm.

    The kernels compute x·a − mean·a, whose rounding a flat image magnifies by 1/√ε.
    """
    axes, first = range(2, rank), x
    if axes:
        first = make("Slice", x, ints([0] * len(axes)), ints([1] * len(axes)), ints(axes))
    if groups < channels:
        size = channels // groups
        first = make("Gather", first, ints(np.arange(channels) // size * size), axis=1)
    return make("Sub", x, first)


def first_opset(step: Step) -> int:
    """From which opset on a step of a safeguard, or of a Reshape for empty tensors, exists."""
    if "start" in step.attributes:
        return 15
    return 14 if "allowzero" in step.attributes else 10 if step.op_type == "Slice" else 1
