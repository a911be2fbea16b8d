"""Adjust a copy of a model so that onnxruntime runs it safely and repeatably."""

import onnx

from normfold.io import protos, tensors
from normfold.io.stored_model import StoredModel, embed


def is_random(model: onnx.ModelProto) -> bool:
    return any(node.op_type in protos.RANDOM_OPS for node in protos.all_nodes(model))


def runnable(stored: StoredModel, seed: int) -> onnx.ModelProto:
    model = protos.copied(stored.proto)
    overwritten = set()
    for node in protos.all_nodes(model):
        kind = node.op_type if node.domain in protos.STANDARD_DOMAINS else ""
        if kind in protos.RANDOM_OPS:
            _seed(node, seed, stored.opset)
        elif kind == "BatchNormalization" and len(node.output) > 1:
            # onnxruntime crashes on unnamed outputs here, and writes into the statistics.
            first = node.output[0]
            node.output[:] = [name or f"{first}/unused_{i}" for i, name in enumerate(node.output)]
            overwritten.update(node.input[3:])
    for tensor in filter(protos.is_external, model.graph.initializer):
        if tensor.name in overwritten:
            embed(tensor, stored.tensor(tensor))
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
