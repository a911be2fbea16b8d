"""Read a Conv, a pool, a dense layer or an affine as a kernel."""

import math

import numpy as np
import onnx_ir as ir

from normfold.analysis.affine import borders, chains
from normfold.analysis.affine.windows import Kernel, Window
from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.facts.facts import Facts
from normfold.passes import weights
from normfold.remarks import Reason, Refusal

SPATIAL, DENSE = frozenset({"Conv", "AveragePool"}), frozenset({"MatMul", "Gemm"})


def source(node: ir.Node, facts: Facts) -> ir.Value | None:
    """The one activation of which the node is a linear map, if it is one."""
    if link := chains.quiet_link(node, facts):
        return link.input
    if nodes.op(node) == "Identity":
        return nodes.operand(node)
    if nodes.op(node) in borders.LAST_OPS:
        return borders.source(node, facts)
    is_layer = nodes.op(node) in SPATIAL | DENSE and not nodes.attribute(node, "transA")
    is_fixed = is_layer and all(map(facts.is_constant, nodes.operands(node)[1:]))
    return nodes.operand(node) if is_fixed and facts.is_activation(nodes.operand(node)) else None


def kernel(node: ir.Node, channels: int, rank: int, facts: Facts) -> Kernel | None:
    """For an input of so many channels and spatial axes. Raises `Refusal` for an unfit weight."""
    if link := chains.quiet_link(node, facts):
        affine = link.affine
        fits = affine.fits(-1 - rank, channels)
        return Kernel.diagonal(affine.scale, affine.shift, channels, rank) if fits else None
    if node.op_type == "Identity":
        return Kernel.identity(channels, rank)
    if (node.op_type in DENSE) != (rank == 0):
        return None
    if node.op_type == "AveragePool":
        return _pool(node, channels, facts)
    stored = nodes.operand(node, 1)
    weights.require_cheap_copy(stored, weights.float_tensor(stored, facts).nbytes, facts)
    weight = weights.exact(stored, facts)
    bias = weights.exact(nodes.optional_operand(node, 2), facts)
    if weight.ndim != rank + 2:
        return None
    if node.op_type in DENSE:
        weight = weight if nodes.attribute(node, "transB") else weight.T
        weight = weight * nodes.attribute(node, "alpha", 1.0)
        bias = bias * nodes.attribute(node, "beta", 1.0)
    groups = nodes.attribute(node, "group", 1)
    window = _window(node, len(weight), channels, groups, weight.shape[2:], facts)
    is_per_channel = bias.size == 1 or bias.size == bias.shape[-1] == len(weight)
    if window is None or window.shape != weight.shape or not is_per_channel:
        return None
    return Kernel(window, weight, bias.reshape(-1) + np.zeros(len(weight)))


def spatial_sizes(value: ir.Value, facts: Facts) -> tuple[int, ...] | None:
    shape = facts.shape(value)
    return None if shape is None else dims.static(shape[2:])


def input_channels(node: ir.Node, facts: Facts) -> int | None:
    """As a Conv's weight tells them."""
    shape = dims.static(facts.shape(nodes.operand(node, 1))) if node.op_type == "Conv" else None
    return shape[1] * nodes.attribute(node, "group", 1) if shape and shape[1:] else None


def _pool(node: ir.Node, channels: int, facts: Facts) -> Kernel | None:
    sizes = tuple(nodes.attribute(node, "kernel_shape"))
    window = _window(node, channels, channels, channels, sizes, facts)
    if window is None or nodes.attribute(node, "ceil_mode"):
        return None
    if any(window.pads) and not nodes.attribute(node, "count_include_pad"):
        raise Refusal(Reason.PADDING, "a branch's pool divides by fewer elements at the edges")
    return Kernel(window, np.full(window.shape, 1 / math.prod(sizes)), np.zeros(channels))


def _window(
    node: ir.Node, outputs: int, inputs: int, groups: int, sizes: tuple[int, ...], facts: Facts
) -> Window | None:
    rank = len(sizes)
    strides = tuple(nodes.attribute(node, "strides", [1] * rank))
    dilations = nodes.attribute(node, "dilations", [1] * rank)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations)]
    pads = _pads(node, spans, strides, facts)
    has_whole_groups = groups > 0 and inputs % groups == outputs % groups == 0
    if pads is None or min(pads, default=0) < 0 or not has_whole_groups:
        return None
    offsets = tuple(
        range(-first, span - first, dilation if span > 1 else 1)
        for first, span, dilation in zip(pads, spans, dilations)
    )
    slack = tuple(first + last - span for first, last, span in zip(pads, pads[rank:], spans))
    return Window(outputs, inputs, groups, offsets, strides, slack)


def _pads(
    node: ir.Node, spans: list[int], strides: tuple[int, ...], facts: Facts
) -> list[int] | None:
    mode = nodes.attribute(node, "auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return list(nodes.attribute(node, "pads", [0] * 2 * len(spans)))
    lengths = spatial_sizes(nodes.operand(node), facts)
    if lengths is None and set(strides) != {1}:
        return None
    rests = (length % stride or stride for length, stride in zip(lengths or strides, strides))
    totals = [span - rest for span, rest in zip(spans, rests)]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if mode == "SAME_UPPER" else more + less
