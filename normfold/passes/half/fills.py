"""Mask fills that float16 does not hold. As infinity, a fill times 0 is NaN."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx

from normfold.graph import nodes
from normfold.io import protos, tensors
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import MASKED
from normfold.passes.half.ranges import Ranges

NEW_FILL = -(2.0**14)  # Three masks can be added without overflow, and its exponential is still 0.
_LOUDEST_SCORE = 2048  # With scores four times this, that fill still hides a position.
_MAX_MASK = 1 << 24  # Elements of a stored mask; a larger constant is a weight.
# These keep a fill a fill, and leave other numbers alone.
_KEEPING = (
    nodes.LAYOUT_OPS
    | nodes.CASTS
    | {"Expand", "Slice", "Gather", "Concat", "Tile", "Trilu", "Pad", "ScatterND"}
    | {"Where", "Add", "Max", "Min", "Clip"}
)


class Fill(NamedTuple):
    """`reach` has the tensors that it is in."""

    value: float
    reach: set[str]
    is_masking: bool  # Otherwise masks are only compared with it.


def _holders(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    inputs = {info.name for info in graph.input}
    yield from ((tensor.name, tensor) for tensor in graph.initializer if tensor.name not in inputs)
    for node in graph.node:
        if node.op_type in ("Constant", "ConstantOfShape"):
            yield from ((node.output[0], a.t) for a in node.attribute if a.name == "value")


def found(ranges: Ranges) -> dict[str, Fill]:
    """The constants whose size does not matter, as only a Softmax of small scores sees them."""
    flow, result, vetoed = ranges.flow, dict[str, Fill](), set[float]()
    for name, proto in _holders(flow.model.proto.graph):
        readers = [flow.nodes[index].op_type for index in flow.readers.get(name, ())]
        is_weight = len(proto.dims) > 1 and not (nodes.LINEAR_OPS | {"Gather"}).isdisjoint(readers)
        is_small = 0 < math.prod(proto.dims) <= _MAX_MASK
        if proto.data_type not in tensors.FLOAT_TYPES or is_weight or not is_small:
            continue
        values = tensors.read(flow.model.tensor(proto))
        if (least := float(values.min(where=np.isfinite(values), initial=0))) <= -MASKED:
            if fill := _followed(name, least, ranges):
                result[name] = fill
            else:  # A mask may be compared with this very number, so its equals stay too.
                vetoed.add(least)
    masking = {fill.value for fill in result.values() if fill.is_masking} - vetoed
    return {name: fill for name, fill in result.items() if fill.value in masking}


def _followed(name: str, value: float, ranges: Ranges) -> Fill | None:
    flow, seen, pending, is_masking = ranges.flow, {name}, [name], False
    while pending:
        current = pending.pop()
        size = ranges.sizes.get(current)
        if current in flow.outputs or (size and size.unfilled > _LOUDEST_SCORE):
            return None
        for node in (flow.nodes[index] for index in flow.readers.get(current, ())):
            op = node.op_type
            if op == "Softmax":
                is_masking = True
            elif op in ("Shape", "Size", "Equal") or (
                op == "CastLike" and node.input[0] != current
            ):
                continue
            elif op in _KEEPING or (op == "Mul" and _is_switched(node, current, ranges)):
                made = [item for item in node.output if item not in seen]
                pending += (n for n in made if n in ranges.sizes or n not in flow.dynamic)
                seen.update(made)
            else:
                return None
    return Fill(value, seen, is_masking)


def _is_switched(product: onnx.NodeProto, fill: str, ranges: Ranges) -> bool:
    """Whether the other factor is only ever 0 or 1."""
    size = ranges.sizes.get(product.input[product.input[0] == fill])
    return size is not None and size.is_binary


def lowered(stored: StoredModel, names: set[str]) -> StoredModel:
    if not names:
        return stored
    result = StoredModel(protos.copied(stored.proto), stored.weights, stored.origin)
    for name, proto in _holders(result.proto.graph):
        if name in names:
            values = tensors.read(stored.tensor(proto))
            fitting = np.where(np.isfinite(values) & (values < NEW_FILL), NEW_FILL, values)
            proto.CopyFrom(onnx.numpy_helper.from_array(fitting.astype(values.dtype), proto.name))
    return result
