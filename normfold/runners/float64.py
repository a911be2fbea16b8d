"""A model whose arithmetic is done in float64: nearer to the truth than any float32 form."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from normfold.graph import nodes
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
        self.nodes: list[onnx.NodeProto] = []
        self._types, self._opset = types, opset
        self._twins: dict[str, str] = {}

    def add_widened(self, node: onnx.NodeProto, read: set[str]) -> None:
        kind = node.op_type if node.domain in protos.STANDARD_DOMAINS else ""
        is_training = kind == "BatchNormalization" and len(node.output) > 1
        if is_training and read.isdisjoint(node.output[1:]) and node.input[0] in self._types:
            x, *affine = map(self._twin, node.input[:3])
            epsilon = next((a.f for a in node.attribute if a.name == "epsilon"), 1e-5)
            wide = self._twins[node.output[0]] = self._standardized(x, affine, epsilon, [0, 2])
            to = self._types[node.input[0]]
            self.nodes.append(onnx.helper.make_node("Cast", [wide], node.output[:1], to=to))
            return
        is_float = len(node.output) == 1 and {*node.input[:1], *node.output} <= self._types.keys()
        if not is_float or kind not in _WIDENED | nodes.CASTS:
            self.nodes.append(node)
            return
        inputs, (output,) = [self._twin(name) for name in node.input], node.output
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        if kind in nodes.CASTS:
            wide = inputs[0]
        elif kind == "InstanceNormalization":  # It has no float64 kernel.
            wide = self._standardized(inputs[0], inputs[1:], attributes.get("epsilon", 1e-5), [2])
        else:
            wide = self._add(kind, *inputs)
            self.nodes[-1].attribute.extend(a for a in node.attribute if a.name != "stash_type")
        self._twins[output] = wide
        self.nodes.append(onnx.helper.make_node("Cast", [wide], [output], to=self._types[output]))

    def _twin(self, name: str) -> str:
        if name in self._types and name not in self._twins:
            self._twins[name] = self._add("Cast", name, to=TensorProto.DOUBLE)
        return self._twins.get(name, name)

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
