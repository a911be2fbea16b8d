"""Layers in a row as one kernel."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from normfold.analysis.affine import borders
from normfold.analysis.affine.windows import Kernel, Window
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.io import tensors
from normfold.io.tensors import Array
from normfold.passes.fold import absorb, layers
from normfold.remarks import Reason, Refusal
from normfold.targets.costs import Pattern

_MAX_WEIGHT = 1 << 26  # Elements of a merged weight, which is held in memory.
# β − μ·γ/√(σ² + ε) is off by up to four half steps, once in a border and once in a folded bias.
_BIAS_STEPS = 4
Price: TypeAlias = Callable[[str, tuple[int, ...]], float]
"""What the target takes for an op or a pattern of some shape, in the type of the layers."""


def composed(
    path: list[ir.Node], channels: int, rank: int, facts: Facts, price: Price
) -> tuple[Kernel, float] | None:
    """The kernel, and the work that the layers take as they are.

    A border may follow only a 1×1 kernel, and must hold its bias. That is what the kernel makes of
    a border of zeros, so the padding can move to the front.
    """
    kernel, work = Kernel.identity(channels, rank), 0.0
    terms = np.zeros(channels)  # The size of what was summed into the bias.
    for at, node in enumerate(path):
        outputs = kernel.window.outputs
        if node.op_type in borders.LAST_OPS:
            border = borders.border(node, outputs, facts)
            if len(border.before) != rank + 2:
                return None
            step = Kernel.padding(outputs, border.before[2:], border.after[2:])
            fills = border.extremes
        elif (layer := layers.kernel(node, outputs, rank, facts)) is not None:
            step, fills = layer, np.zeros(outputs)
        else:
            return None
        if math.prod(step.window.after(kernel.window).shape) > _MAX_WEIGHT:
            raise Refusal(Reason.TOO_LARGE, f"a merged weight would pass {_MAX_WEIGHT:,} elements")
        if any(step.window.pads):
            _require_bias(fills, kernel, terms, absorb.float_type(node.outputs[0], facts))
        work += _work(node, step.window, price)
        terms = replace(step, weight=np.abs(step.weight), bias=np.abs(step.bias)).of_flat(terms)
        kernel = step.after(kernel) if at else step
    return kernel, work


def _require_bias(fills: Array, kernel: Kernel, terms: Array, dtype: ir.DataType) -> None:
    if not kernel.window.sees_only_zeros_outside:
        raise Refusal(Reason.PADDING, "a branch pads the result of a layer that is wider than 1×1")
    # A bias may have cancelled before it was stored. What it was summed from is taken to be no
    # larger than the largest bias, nor than the channel's own result for inputs of size 1.
    gains = np.abs(kernel.weight).reshape(len(terms), -1).sum(1)
    sizes = terms + np.minimum(gains, terms.max())
    allowance = _BIAS_STEPS * float(tensors.limits(dtype).eps) * sizes
    if not (np.abs(fills - kernel.bias) <= allowance).all():
        raise Refusal(
            Reason.PADDING,
            "a branch's border holds other numbers than the bias of the layer before",
        )


def layer_work(window: Window, price: Price) -> float:
    """For one position of the output."""
    return window.outputs * price(Pattern.LAYER, (window.groups, *window.shape[1:]))


def _work(node: ir.Node, window: Window, price: Price) -> float:
    """An affine or a Pad beside a layer would be folded into it anyway."""
    if node.op_type == "AveragePool":
        return window.outputs * price(Pattern.POOL, window.shape[2:])
    if node.op_type in nodes.LINEAR_OPS:
        return layer_work(window, price)
    is_copy = node.op_type in borders.LAST_OPS - {"Pad"}
    return window.outputs * price(node.op_type, ()) if is_copy else 0
