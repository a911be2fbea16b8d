"""Strip a piece of its names and weights, so that all pieces of its kind can share one session."""

import itertools
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from normfold.graph import nodes
from normfold.io import protos, tensors
from normfold.io.stored_model import StoredModel
from normfold.options import Feeds

_MAX_BYTES = 1 << 16  # Of a piece. This bounds the memory that each kept session takes.
# With onnxruntime's optimizer and prepacking off, these treat a constant like any other operand.
_TAKE_FED_WEIGHTS = (
    nodes.ARITHMETIC | nodes.LINEAR_OPS | nodes.FUSED_NORMS | {"BatchNormalization", "Identity"}
)
_FED_TYPES: dict[int, str] = {
    TensorProto.FLOAT16: "<f2",
    TensorProto.FLOAT: "<f4",
    TensorProto.DOUBLE: "<f8",
}


class Template(NamedTuple):
    """A piece whose values are numbered, and whose float weights are inputs."""

    model: bytes
    names: dict[str, str]  # What each value of the piece is called in `model`.
    weights: Feeds  # By their names in `model`.


def template_of(stored: StoredModel) -> Template | None:
    """None if the piece needs a session of its own."""
    piece = stored.proto
    if piece.functions or piece.graph.sparse_initializer or piece.ir_version < 4:
        return None
    if piece.ByteSize() > _MAX_BYTES:
        return None
    model, numbers = protos.copied(piece), map(str, itertools.count())
    graph = model.graph
    names = defaultdict(numbers.__next__, {"": ""})
    fixed = {info.name for info in graph.input}  # A weight among these may be fed, or not.
    for node in graph.node:
        if _has_state(node) or any(protos.subgraphs(node)):
            return None
        inputs = list(node.input)
        if node.op_type not in _TAKE_FED_WEIGHTS or node.domain not in protos.STANDARD_DOMAINS:
            fixed.update(inputs)
        node.input[:] = [names[name] for name in inputs]
        node.output[:] = [names[name] for name in node.output]
        for label in ("name", "doc_string", "metadata_props"):
            node.ClearField(label)
    for info in (*graph.input, *graph.output, *graph.value_info):
        info.name = names[info.name]
    weights = {}
    graph.ClearField("initializer")
    for tensor in piece.graph.initializer:
        name = names[tensor.name]
        if tensor.data_type in _FED_TYPES and tensor.name not in fixed:
            weights[name] = _values(tensor, stored)
            graph.input.append(_declared(name, tensor.data_type, tuple(tensor.dims)))
        else:
            graph.initializer.append(tensor)
            graph.initializer[-1].name = name
    if stored.weights and any(map(protos.is_external, protos.all_tensors(model))):
        return None
    return Template(model.SerializeToString(), dict(names), weights)


def _has_state(node: onnx.NodeProto) -> bool:
    """Whether one run may change the next. In training, onnxruntime writes into the statistics."""
    if node.op_type == "BatchNormalization":
        return len(node.output) > 1
    is_known = node.domain in protos.STANDARD_DOMAINS or node.op_type in nodes.FUSED_NORMS
    return node.op_type in protos.RANDOM_OPS or not is_known


@lru_cache(maxsize=1024)
def _declared(name: str, dtype: int, shape: tuple[int, ...]) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, dtype, shape)


def _values(tensor: TensorProto, stored: StoredModel) -> tensors.Array:
    if raw := tensor.raw_data:  # Several times as fast as the general way.
        return np.frombuffer(raw, _FED_TYPES[tensor.data_type]).reshape(tensor.dims)
    return tensors.read(stored.tensor(tensor))
