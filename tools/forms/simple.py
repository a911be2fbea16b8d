"""Single ops, and the activations that onnxruntime has one op for."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from normfold.ops.expansions import TO_FIRST, TO_LAST
from normfold.ops.record import CHANNELS_LAST_DOMAIN
from tools.forms.graphs import Form, Graph

Step = Callable[[Graph, str], Any]


def on_input(shape: Sequence[int], steps: Mapping[str, Step]) -> dict[str, Form]:
    def form(step: Step, g: Graph) -> Any:
        return step(g, g.input(*shape))

    return {label: partial(form, step) for label, step in steps.items()}


def silu(g: Graph, x: str) -> str:
    return g.Mul(x, g.Sigmoid(x))


def _unary(*op_types: str) -> dict[str, Step]:
    return {op: lambda g, x, op=op: getattr(g, op)(x) for op in op_types}


def _in_both_layouts(
    n: int, c: int, side: int, steps: Callable[[int], dict[str, Step]]
) -> dict[str, Form]:
    """`steps` takes the axis of the channels."""
    last = {f"{label}, channels last": step for label, step in steps(3).items()}
    return on_input((n, c, side, side), steps(1)) | on_input((n, side, side, c), last)


def launches(c: int) -> dict[str, Form]:
    """Too small for the kernel's own time to count."""
    return on_input(
        (1, c, c, c),
        {
            "Relu": lambda g, x: g.Relu(x),
            "Add": lambda g, x: g.Add(x, g.weight(c)),
            "Reshape, Relu": lambda g, x: g.Relu(g.Reshape(x, g.ints(-1))),
            "Transpose": lambda g, x: g.Transpose(x, perm=TO_LAST),
            "Concat": lambda g, x: g.Concat(x, x, axis=1),
            "MatMul": lambda g, x: g.MatMul(x, g.weight(c, c)),
            "LayerNormalization": lambda g, x: g.LayerNormalization(x, g.weight(c)),
            "Conv": lambda g, x: g.Conv(x, g.weight(c, c, 1, 1)),
            "Conv with bias": lambda g, x: g.Conv(x, g.weight(c, c, 1, 1), g.weight(c)),
        },
    )


def elementwise(n: int, c: int, side: int) -> dict[str, Form]:
    shape = n, c, side, side

    def cast(g: Graph, x: str) -> str:
        return g.Cast(x, to=TensorProto.FLOAT if g.dtype == "float16" else TensorProto.FLOAT16)

    def broadcasts(axis: int) -> dict[str, Step]:
        vector = (c, 1, 1) if axis == 1 else (c,)
        pixels = (n, 1, side, side) if axis == 1 else (n, side, side, 1)
        return {
            "Add per channel": lambda g, x: g.Add(x, g.weight(*vector)),
            "Max per channel": lambda g, x: g.Max(x, g.weight(*vector)),
            "PRelu": lambda g, x: g.PRelu(x, g.weight(*vector)),
            "Mul per sample and channel": lambda g, x: g.Mul(x, g.input(n, *(1, 1, *vector)[-3:])),
            "Div per pixel": lambda g, x: g.Div(x, g.input(*pixels)),
            "BatchNormalization": lambda g, x: g.BatchNormalization(
                x,
                *(g.weight(c) for _ in range(3)),
                g.constant(np.ones(c)),
                domain="" if axis == 1 else CHANNELS_LAST_DOMAIN,
            ),
        }

    steps = _unary("Relu", "LeakyRelu", "Sigmoid", "Tanh", "Erf", "HardSigmoid", "HardSwish") | {
        "Clip": lambda g, x: g.Clip(x, g.constant(0), g.constant(6)),
        "Cast to the other float": cast,
        "Mul by a scalar": lambda g, x: g.Mul(x, g.constant(0.5)),
        "Pow by 2": lambda g, x: g.Pow(x, g.constant(2)),
        "Add": lambda g, x: g.Add(x, g.input(*shape)),
        "Sum of 3": lambda g, x: g.Sum(x, g.input(*shape), g.input(*shape)),
    }
    return on_input(shape, steps) | _in_both_layouts(n, c, side, broadcasts)


def movement(n: int, c: int, side: int) -> dict[str, Form]:
    def steps(axis: int) -> dict[str, Step]:
        def spatial(value: float, other: float) -> list[float]:
            return [other if at in (0, axis) else value for at in range(4)]

        def image(g: Graph, channels: int) -> str:
            return g.input(n, *((channels, side, side) if axis == 1 else (side, side, channels)))

        return {
            "Transpose to the other layout": lambda g, x: g.Transpose(
                x, perm=TO_LAST if axis == 1 else TO_FIRST
            ),
            "Concat with as many": lambda g, x: g.Concat(x, image(g, c), axis=axis),
            "Concat with 32 more": lambda g, x: g.Concat(x, image(g, 32), axis=axis),
            "Split in 2": lambda g, x: g.Split(x, axis=axis, num_outputs=2, outputs=(0, 1)),
            "Slice of half": lambda g, x: g.Slice(x, g.ints(0), g.ints(c // 2), g.ints(axis)),
            "Pad by 1": lambda g, x: g.Pad(x, g.constant(2 * spatial(1, 0), "int64")),
            "Resize 2x nearest": lambda g, x: g.Resize(x, "", g.constant(spatial(2, 1), "float32")),
        }

    # With the channels last, a linear Resize can end in an illegal memory access.
    return _in_both_layouts(n, c, side, steps) | {
        "Resize 2x linear": lambda g: g.Resize(
            g.input(n, c, side, side), "", g.constant([1, 1, 2, 2], "float32"), mode="linear"
        )
    }


def pools(n: int, c: int, side: int) -> dict[str, Form]:
    def steps(axis: int) -> dict[str, Step]:
        axes, domain = ((2, 3), "") if axis == 1 else ((1, 2), CHANNELS_LAST_DOMAIN)
        halving = {"strides": [2, 2], "domain": domain}
        return {
            "ReduceMean of the pixels": lambda g, x: g.ReduceMean(x, g.ints(*axes)),
            "GlobalAveragePool": lambda g, x: g.GlobalAveragePool(x, domain=domain),
            "MaxPool of 3": lambda g, x: g.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4, **halving),
            "AveragePool of 2": lambda g, x: g.AveragePool(x, kernel_shape=[2, 2], **halving),
        }

    return _in_both_layouts(n, c, side, steps)


def activations(*shape: int) -> dict[str, Form]:
    width = shape[-1]

    def gelu(g: Graph, x: str) -> str:
        curve = g.Add(g.Erf(g.Div(x, g.constant(2**0.5))), g.constant(1))
        return g.Mul(g.Mul(x, curve), g.constant(0.5))

    def gated(g: Graph, x: str) -> str:
        value, gate = g.Split(g.Add(x, g.weight(width)), axis=2, num_outputs=2, outputs=(0, 1))
        return g.Mul(value, g.Gelu(gate))

    steps: dict[str, Step] = {
        "Add of a bias": lambda g, x: g.Add(x, g.weight(width)),
        "Gelu in primitives": gelu,
        "Gelu": lambda g, x: g.Gelu(x),
        "Gelu by tanh": lambda g, x: g.Gelu(x, approximate="tanh"),
        "BiasGelu": lambda g, x: g.own("BiasGelu", x, g.weight(width)),
        "FastGelu": lambda g, x: g.own("FastGelu", x),
        "FastGelu with bias": lambda g, x: g.own("FastGelu", x, g.weight(width)),
        "Sigmoid, Mul": silu,
        "QuickGelu": lambda g, x: g.own("QuickGelu", x, alpha=1.0),
        "Add, Split, Gelu, Mul": gated,
        "BiasSplitGelu": lambda g, x: g.own("BiasSplitGelu", x, g.weight(width)),
    }
    return on_input(shape, steps)


def products(rows: int, width: int, outputs: int) -> dict[str, Form]:
    def product(g: Graph, x: str, times: int = 1) -> str:
        return g.MatMul(x, g.weight(width, times * outputs))

    steps: dict[str, Step] = {
        "MatMul": product,
        "MatMul, Add": lambda g, x: g.Add(product(g, x), g.weight(outputs)),
        "Gemm with bias": lambda g, x: g.Gemm(x, g.weight(width, outputs), g.weight(outputs)),
        "3 MatMuls": lambda g, x: [product(g, x) for _ in range(3)],
        "3 as one MatMul": lambda g, x: product(g, x, 3),
        "3 as one MatMul, Split": lambda g, x: g.Split(
            product(g, x, 3), axis=1, num_outputs=3, outputs=(0, 1, 2)
        ),
    }
    return on_input((rows, width), steps)


def softmaxes(n: int, heads: int, length: int) -> dict[str, Form]:
    mask = n, 1, length, length
    steps = _unary("Softmax") | {
        "Add of a mask": lambda g, x: g.Add(x, g.input(*mask)),
        "Where of a mask": lambda g, x: g.Where(g.input(*mask, dtype="bool"), x, g.constant(-1e4)),
        "BiasSoftmax": lambda g, x: g.own(
            "BiasSoftmax", x, g.input(n, 1, 1, length), axis=3, is_inner_broadcast=1
        ),
    }
    return on_input((n, heads, length, length), steps)
