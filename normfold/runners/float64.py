"""A model whose arithmetic is done in float64: nearer to the truth than any float32 form."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from normfold.graph import epsilons, nodes
from normfold.graph.retype import Retyper
from normfold.io import protos, tensors
from normfold.io.stored_model import StoredModel

# What norms and gates are made of. There is no float64 Conv, and weights would double in size.
_WIDENED = (
    nodes.ARITHMETIC
    | nodes.LAYOUT_OPS
    | {"Neg", "Abs", "Sqrt", "Reciprocal", "Pow", "Max", "Min", "Sum", "Expand", "Tile"}
    | {"Sigmoid", "Tanh"}
    | {"ReduceMean", "ReduceSum", "ReduceSumSquare", "ReduceL2"}
    | {"LayerNormalization", "RMSNormalization", "InstanceNormalization"}
)


def in_float64(stored: StoredModel) -> StoredModel:
    """Each run of such ops rounds only once, where another op or an output reads it."""
    model = protos.copied(stored.proto)
    widener = _Widener(_float_types(model), stored.opset)
    read = {name for node in model.graph.node for name in protos.reads(node)}
    read.update(info.name for info in model.graph.output)
    for node in stored.proto.graph.node:
        widener.add_widened(node, read)
    del model.graph.node[:]
    model.graph.node.extend(widener.nodes)
    return StoredModel(model, stored.weights)


def _float_types(model: onnx.ModelProto) -> dict[str, int]:
    try:
        graph = onnx.shape_inference.infer_shapes(model).graph
    except onnx.shape_inference.InferenceError:  # Its declared types will have to do.
        graph = model.graph
    infos = (*graph.input, *graph.value_info, *graph.output)
    types = {info.name: info.type.tensor_type.elem_type for info in infos}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return {name: dtype for name, dtype in types.items() if dtype in tensors.FLOAT_TYPES}


class _Widener:
    """Every tensor keeps its name and type, and gets a float64 twin where one is needed."""

    def __init__(self, types: dict[str, int], opset: int) -> None:
        self._types, self._opset = types, opset
        self._retyper = Retyper(types.get, "normfold_")
        self.nodes = self._retyper.nodes

    def add_widened(self, node: onnx.NodeProto, read: set[str]) -> None:
        kind = node.op_type if node.domain in protos.STANDARD_DOMAINS else ""
        is_training = kind == "BatchNormalization" and len(node.output) > 1
        is_float = {*node.input[:1], *node.output[:1]} <= self._types.keys()
        is_alone = read.isdisjoint(node.output[1:]) if is_training else len(node.output) == 1
        if not (is_float and is_alone and (is_training or kind in _WIDENED | nodes.CASTS)):
            self.nodes.append(node)
            return
        x, *others = inputs = [self._retyper.read(name, TensorProto.DOUBLE) for name in node.input]
        if kind in nodes.CASTS:
            self._add("Identity", x)
        elif is_training or kind == "InstanceNormalization":  # These have no float64 kernel.
            axes = [0, 2] if is_training else [2]
            self._standardized(x, others[:2], epsilons.of_norm(node) or 0.0, axes)
        else:
            self._add(kind, *inputs)
            self.nodes[-1].attribute.extend(a for a in node.attribute if a.name != "stash_type")
        self.nodes[-1].output[0] = self._retyper.write(node.output[0], TensorProto.DOUBLE)
        self._retyper.read(node.output[0])

    def _add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"normfold/wide_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def _constant(self, values: list[int] | float) -> str:
        array = np.array(values, np.int64 if isinstance(values, list) else np.float64)
        return self._add("Constant", value=onnx.numpy_helper.from_array(array))

    def _standardized(self, x: str, affine: Sequence[str], epsilon: float, axes: list[int]) -> str:
        """Over these axes of [batch, channels, positions]."""
        add = self._add
        rows = add("Reshape", x, self._constant([0, 0, -1]))
        centred = add("Sub", rows, self._mean(rows, axes))
        variance = add(
            "Add", self._mean(add("Mul", centred, centred), axes), self._constant(epsilon)
        )
        result = add("Div", centred, add("Sqrt", variance))
        for op_type, vector in zip(("Mul", "Add"), affine):
            result = add(op_type, result, add("Reshape", vector, self._constant([-1, 1])))
        return add("Reshape", result, add("Shape", x))

    def _mean(self, rows: str, axes: list[int]) -> str:
        if self._opset < 18:
            return self._add("ReduceMean", rows, axes=axes)
        return self._add("ReduceMean", rows, self._constant(axes))
