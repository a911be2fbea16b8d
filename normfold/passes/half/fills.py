"""Mask fills that float16 does not hold. As infinity, a fill times 0 is NaN."""

from collections.abc import Iterator

import numpy as np
import onnx

from normfold.graph import nodes
from normfold.graph.dataflow import Dataflow
from normfold.io import protos, tensors
from normfold.io.stored_model import StoredModel
from normfold.passes.half.ranges import FILL, LARGEST

NEW_FILL = -(2.0**14)  # Three masks can be added without overflow, and its exponential is still 0.
_MAX_MASK = 1 << 24  # Elements of a stored mask; a larger constant is a weight.


def _holders(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    inputs = {info.name for info in graph.input}
    yield from ((tensor.name, tensor) for tensor in graph.initializer if tensor.name not in inputs)
    for node in graph.node:
        if node.op_type in ("Constant", "ConstantOfShape"):
            yield from ((node.output[0], a.t) for a in node.attribute if a.name == "value")


def found(model: StoredModel) -> dict[str, tuple[float, set[str]]]:
    """Each fill that only a Softmax ever sees: its value, and the tensors that it is in."""
    flow, result = Dataflow(model, ()), {}
    for name, proto in _holders(model.proto.graph):
        readers = (flow.nodes[index].op_type for index in flow.readers.get(name, ()))
        is_weight = (
            any(op in nodes.LINEAR_OPS or op == "Gather" for op in readers) and len(proto.dims) > 1
        )
        if (
            proto.data_type not in tensors.FLOAT_TYPES
            or is_weight
            or not 0 < np.prod(proto.dims) <= _MAX_MASK
        ):
            continue
        values = tensors.read(model.tensor(proto))
        least = float(values.min(where=np.isfinite(values), initial=0))
        if least <= -FILL and (reach := _until_softmax(name, flow)):
            result[name] = least, reach
    return result


def _until_softmax(name: str, flow: Dataflow) -> set[str]:
    seen, pending, is_masking = {name}, [name], False
    while pending:
        if (current := pending.pop()) in flow.outputs:
            return set()
        for node in (flow.nodes[index] for index in flow.readers.get(current, ())):
            if node.op_type == "Softmax" or "Attention" in node.op_type:
                is_masking = True
            elif node.op_type in nodes.LINEAR_OPS or any(protos.subgraphs(node)):
                return set()
            elif node.op_type not in ("Shape", "Size") and not (
                node.op_type == "CastLike" and node.input[0] != current
            ):
                pending += set(node.output) - seen
                seen.update(node.output)
    return seen if is_masking else set()


def lowered(stored: StoredModel) -> StoredModel:
    names = {name for name, (value, _) in found(stored).items() if value < -LARGEST}
    result = StoredModel(protos.copied(stored.proto), stored.weights, stored.origin)
    for name, proto in _holders(result.proto.graph):
        if name in names:
            values = tensors.read(stored.tensor(proto))
            fitting = np.where(np.isfinite(values) & (values < NEW_FILL), NEW_FILL, values)
            proto.CopyFrom(onnx.numpy_helper.from_array(fitting.astype(values.dtype), proto.name))
    return result if names else stored
