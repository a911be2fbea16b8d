"""Clamps at the ends of float16's range, which a model has only against overflow.

T5 exported in float16 has one behind each block. It keeps NaN away, and cuts the stream off.
"""

import onnx

from normfold.graph import ifs, nodes
from normfold.graph.dataflow import Dataflow, drop_dead_nodes
from normfold.io import protos, tensors
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import LARGEST_HALF

_NEAR_THE_END = 64000  # Some stay 1,000 below it.


def removed(stored: StoredModel) -> tuple[StoredModel, list[str]]:
    """The model without them, and the tensors that they made."""
    opened = ifs.opened(stored)
    flow = Dataflow(opened, (info.name for info in stored.proto.graph.input))
    found = [index for index, node in enumerate(flow.nodes) if _is_guard(node, flow)]
    if not found:
        return stored, []
    result = StoredModel(protos.copied(opened.proto), stored.weights, stored.origin)
    for node in (result.proto.graph.node[index] for index in found):
        node.op_type = "Identity"
        del node.input[1:]
    drop_dead_nodes(result)
    protos.drop_unread_constants(result.proto.graph)
    return ifs.closed(result), [flow.nodes[index].output[0] for index in found]


def _is_guard(node: onnx.NodeProto, flow: Dataflow) -> bool:
    if node.op_type not in ("Clip", "Min", "Max") or not any(node.input[1:]):
        return False
    is_half = flow.halves.get(node.input[0]) == onnx.TensorProto.FLOAT16
    signs = {"Clip": (-1, 1), "Min": (1,), "Max": (-1,)}[node.op_type]
    bounds = [(name, sign) for name, sign in zip(node.input[1:], signs) if name]
    is_plain = is_half and len(node.input) <= len(signs) + 1 and node.input[0] in flow.varying
    # A lower bound alone is how masks are kept finite.
    is_of_a_stream = any(sign > 0 for _, sign in bounds) or _feeds_a_guard(node, flow)
    return is_plain and is_of_a_stream and all(_is_an_end(*bound, flow) for bound in bounds)


def _feeds_a_guard(node: onnx.NodeProto, flow: Dataflow) -> bool:
    readers = (flow.nodes[index] for index in flow.readers.get(node.output[0], ()))
    return any(reader.op_type == "Min" and _is_guard(reader, flow) for reader in readers)


def _is_an_end(name: str, sign: int, flow: Dataflow) -> bool:
    """Whether a scalar is near the largest float16 of that sign, however it is chosen."""
    if name not in flow.dynamic and (stored := flow.stored(name)) is not None:
        values = tensors.read(flow.model.tensor(stored))
        return not stored.dims and _NEAR_THE_END <= sign * float(values) <= LARGEST_HALF
    node = flow.nodes[flow.position[name]] if name in flow.position else None
    if node is not None and node.op_type == "Where":
        return all(_is_an_end(choice, sign, flow) for choice in node.input[1:])
    if node is not None and node.op_type in nodes.CASTS | {"Neg", "Identity"}:
        return _is_an_end(node.input[0], -sign if node.op_type == "Neg" else sign, flow)
    return False
