"""Mask fills that float16 does not hold. As infinity, a fill times 0 is NaN."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.recoding import Recoding
from normfold.io import tensors
from normfold.io.tensors import LARGEST_HALF, MASKED
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.passes.half import constants
from normfold.passes.half.flow import Flow
from normfold.passes.half.ranges import Ranges

NEW_FILL = -(2.0**14)  # Three masks can be added without overflow, and its exponential is still 0.
_LOUDEST_SCORE = 2048  # With scores four times this, that fill still hides a position.
_MAX_MASK = 1 << 24  # Elements of a stored mask; a larger constant is a weight.
_KEEPING = ("Add", "Max", "Min", "Clip")  # With a mask, these keep a fill a fill.


class Fill(NamedTuple):
    """A large negative number in a constant. `reach` has the tensors that it is in."""

    value: float
    reach: set[ir.Value]
    is_masking: bool  # Otherwise masks are only compared with it.


def found(flow: Flow, ranges: Ranges) -> dict[ir.Value, Fill]:
    """The constants whose size does not matter, as only a Softmax of small scores sees them."""
    result, vetoed = dict[ir.Value, Fill](), set[float]()
    for value in (*flow.stored(), *(node.outputs[0] for node in flow.nodes if node.outputs)):
        if _may_be_a_mask(value) and (least := ranges[value].least) <= -MASKED:
            if fill := _followed(value, least, flow, ranges):
                result[value] = fill
            else:  # A mask may be compared with this very number, so its equals stay too.
                vetoed.add(least)
    masking = {fill.value for fill in result.values() if fill.is_masking} - vetoed
    return {value: fill for value, fill in result.items() if fill.value in masking}


def reach(fills: Mapping[ir.Value, Fill]) -> set[ir.Value]:
    return {value for fill in fills.values() for value in fill.reach}


def _may_be_a_mask(value: ir.Value) -> bool:
    tensor = constants.held_by(value)
    if tensor is None or tensor.dtype not in tensors.FLOAT_TYPES or value.is_graph_input():
        return False
    readers = (node.op_type for node in nodes.readers(value))
    is_weight = len(tensor.shape) > 1 and not (nodes.LINEAR_OPS | {"Gather"}).isdisjoint(readers)
    return not is_weight and 0 < math.prod(tensors.dims(tensor)) <= _MAX_MASK


def _followed(start: ir.Value, fill: float, flow: Flow, ranges: Ranges) -> Fill | None:
    seen, pending, is_masking = {start}, [start], False
    while pending:
        current = pending.pop()
        size = ranges.get(current)
        if current.is_graph_output() or size is None or size.unfilled > _LOUDEST_SCORE:
            return None
        for node in nodes.readers(current):
            kind = nodes.op(node)
            keeps = Trait.MOVES | Trait.CAST in table.of(node) or kind in _KEEPING
            if kind == "Softmax":
                is_masking = True
            elif keeps or (kind == "Mul" and _is_switched(node, current, ranges)):
                pending += (v for v in node.outputs if v not in seen and flow.is_float(v))
                seen.update(node.outputs)
            elif kind != "Equal":
                return None
    return Fill(fill, seen, is_masking)


def _is_switched(product: ir.Node, fill: ir.Value, ranges: Ranges) -> bool:
    """Whether the other factor is only ever 0 or 1."""
    size = ranges.get(nodes.operand(product, 1 if product.inputs[0] is fill else 0))
    return size is not None and size.is_binary


def lowering(fills: Mapping[ir.Value, Fill]) -> Recoding:
    """Of those that are beyond float16's range. Only rows that are all padding change by it."""
    plan = Recoding()
    for value, fill in fills.items():
        if fill.value < -LARGEST_HALF and (tensor := constants.held_by(value)) is not None:
            old = tensors.read(tensor)
            new = np.where(np.isfinite(old) & (old < NEW_FILL), NEW_FILL, old)
            plan.tensors[value] = ir.Tensor(new.astype(old.dtype))
    return plan
