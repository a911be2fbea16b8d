"""Adjust a copy of a model so that onnxruntime runs it safely and repeatably."""

import onnx
from onnx import TensorProto

from normfold.io import protos, tensors
from normfold.io.stored_model import StoredModel, embed


def is_random(model: onnx.ModelProto) -> bool:
    return any(node.op_type in protos.RANDOM_OPS for node in protos.all_nodes(model))


def runnable(stored: StoredModel, seed: int, *, widen: bool = True) -> onnx.ModelProto:
    model = protos.copied(stored.proto)
    overwritten = set()
    has_bfloat16 = any(t.data_type == TensorProto.BFLOAT16 for t in model.graph.initializer)
    has_bfloat16 |= any(
        i.type.tensor_type.elem_type == TensorProto.BFLOAT16 for i in model.graph.input
    )
    for node in protos.all_nodes(model):
        kind = node.op_type if node.domain in protos.STANDARD_DOMAINS else ""
        if kind in protos.RANDOM_OPS:
            _seed(node, seed, stored.opset)
        elif kind == "BatchNormalization" and len(node.output) > 1:
            # onnxruntime crashes on unnamed outputs here, and writes into the statistics.
            first = node.output[0]
            node.output[:] = [name or f"{first}/unused_{i}" for i, name in enumerate(node.output)]
            overwritten.update(node.input[3:])
        elif kind == "Cast":
            has_bfloat16 |= any(
                a.name == "to" and a.i == TensorProto.BFLOAT16 for a in node.attribute
            )
    for tensor in filter(protos.is_external, model.graph.initializer):
        if tensor.name in overwritten:
            embed(tensor, stored.tensor(tensor))
    if has_bfloat16 and widen:
        _widen_graph(model.graph, stored)
    return model


def embed_halves(model: onnx.ModelProto, stored: StoredModel) -> None:
    """Move the half-precision weights into the model itself, if they fit."""
    external = filter(protos.is_external, protos.all_tensors(model))
    halves = [(t, stored.tensor(t)) for t in external if t.data_type in tensors.HALF_TYPES]
    size = model.ByteSize() + sum(weight.nbytes for _, weight in halves)
    for tensor, weight in halves if size < onnx.checker.MAXIMUM_PROTOBUF else ():
        embed(tensor, weight)


def _seed(node: onnx.NodeProto, seed: int, opset: int) -> None:
    """One seed for all: any numbering of the nodes would differ between two files."""
    if any(attribute.name == "seed" for attribute in node.attribute):
        return
    number = seed % 2**20 + 1
    if node.op_type != "Dropout":
        node.attribute.append(onnx.helper.make_attribute("seed", float(number)))
    elif opset >= 12:
        node.attribute.append(onnx.helper.make_attribute("seed", number))


def _widen_graph(graph: onnx.GraphProto, stored: StoredModel) -> None:
    """onnxruntime has hardly any bfloat16 kernels for the CPU, so compute in float32."""
    for info in (*graph.input, *graph.output, *graph.value_info):
        if info.type.tensor_type.elem_type == TensorProto.BFLOAT16:
            info.type.tensor_type.elem_type = TensorProto.FLOAT
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype") and attribute.i == TensorProto.BFLOAT16:
                attribute.i = TensorProto.FLOAT
            elif attribute.t.data_type == TensorProto.BFLOAT16:
                _widen_tensor(attribute.t, stored)
        for body in protos.subgraphs(node):
            _widen_graph(body, stored)
    inputs = {info.name for info in graph.input}
    for tensor in graph.initializer:
        if tensor.data_type != TensorProto.BFLOAT16:
            continue
        if protos.is_external(tensor) and tensor.name not in inputs:
            name, tensor.name = tensor.name, f"{tensor.name}/bfloat16"
            graph.node.insert(0, onnx.helper.make_node("Cast", [tensor.name], [name], to=1))
        else:
            _widen_tensor(tensor, stored)


def _widen_tensor(tensor: TensorProto, stored: StoredModel) -> None:
    wide = tensors.read(stored.tensor(tensor)).astype("float32")
    tensor.CopyFrom(onnx.numpy_helper.from_array(wide, tensor.name))
