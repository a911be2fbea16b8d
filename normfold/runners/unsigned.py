"""The same integer products with uint8 weights, which no CPU's kernel saturates on."""

import numpy as np
import onnx
import onnx_ir as ir

from normfold.io import protos, tensors
from normfold.io.stored_model import StoredModel
from normfold.ops import table


def with_unsigned_weights(model: StoredModel) -> StoredModel | None:
    """None if it has no product with a stored int8 weight and zero point."""
    result = StoredModel(protos.copied(model.proto), dict(model.weights))
    signed = {
        t.name: t for t in model.proto.graph.initializer if t.data_type == onnx.TensorProto.INT8
    }
    shifted = set()
    for node in result.proto.graph.node:
        places = table.of(node).weight_codes
        if places and all(at < len(node.input) and node.input[at] in signed for at in places):
            for at in places:
                shifted.add(node.input[at])
                node.input[at] += "/uint8"
    for name in sorted(shifted):
        codes = tensors.read(model.tensor(signed[name])).astype(np.int16) + 128
        result.add_initializer(f"{name}/uint8", ir.Tensor(np.asarray(codes, np.uint8)))
    return result if shifted else None
