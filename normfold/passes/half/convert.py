"""Convert a model to float16. Its inputs and outputs keep their types, and weights stream."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto

from normfold.graph.retype import Retyper
from normfold.io import protos, tensors
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import LARGEST_HALF
from normfold.passes.half.ranges import CARRIERS, Ranges
from normfold.passes.half.wide_nodes import half_ports

_FLOAT, _HALF = TensorProto.FLOAT, TensorProto.FLOAT16


class Converter:
    """`wide` has the indices of the nodes that stay in float32."""

    def __init__(self, ranges: Ranges, wide: dict[int, str]) -> None:
        self._ranges, self._flow, self._wide = ranges, ranges.flow, wide
        old = self._flow.model
        self._result = StoredModel(protos.copied(old.proto), dict(old.weights), old.origin)
        self._overridable = {info.name for info in old.proto.graph.input}
        self._retyper = Retyper(lambda name: _FLOAT if self._is_float(name) else None)
        self._nodes = self._retyper.nodes

    def run(self) -> StoredModel:
        flow, graph = self._flow, self._result.proto.graph
        for index, node in enumerate(flow.nodes):
            if flow.dynamic.intersection(node.output):
                self._convert(index, protos.copied(node))
            else:
                self._nodes.append(node)
        for name in flow.outputs:
            self._as(name, _FLOAT)
        del graph.node[:]
        graph.node.extend(self._nodes)
        for info in graph.value_info:
            if self._retyper.forms(info.name).get(_HALF) == info.name:
                info.type.tensor_type.elem_type = _HALF
        protos.drop_unread_constants(graph)
        return self._result

    def _is_float(self, name: str) -> bool:
        if name in self._ranges.types:
            return self._ranges.types[name] == _FLOAT
        if name in self._flow.dynamic or name in self._flow.halves:
            return False
        if name in self._flow.position:
            node = self._flow.nodes[self._flow.position[name]]
            stated = {a.name: a.i or a.t.data_type for a in node.attribute}
            if node.op_type == "Constant":
                return bool(stated.get("value") == _FLOAT)

            if node.op_type == "Cast":
                return bool(stated["to"] == _FLOAT)
            is_like = node.op_type in ("CastLike", "DequantizeLinear")
            return node.op_type in CARRIERS and self._is_float(node.input[is_like])
        return name in self._flow.initializers and self._flow.initializers[name].data_type == _FLOAT

    def _convert(self, index: int, node: onnx.NodeProto) -> None:
        floats = [name for name in node.output if self._is_float(name)]
        read = [name for name in node.input if name in self._flow.dynamic and self._is_float(name)]
        # An op that only looks at floats, as Shape or ArgMax does, takes them as they come.
        comes_half = any(_HALF in self._retyper.forms(name) for name in read)
        is_half = index not in self._wide and (bool(floats) or comes_half)
        inputs, outputs = half_ports(node.op_type, self._flow.model.opset)
        for name in self._flow.reads[index] if any(protos.subgraphs(node)) else ():
            self._as(name, _FLOAT)  # A body reads it under its own name.
        for at, name in enumerate(node.input):
            is_cast_to_half = node.op_type == "Cast" and is_half and floats
            if is_cast_to_half and _HALF not in self._retyper.forms(name):
                continue  # It narrows by itself.
            is_narrow = is_half and inputs[min(at, len(inputs) - 1)]
            node.input[at] = self._as(name, _HALF if is_narrow else _FLOAT)
        for at, name in enumerate(node.output):
            if is_half and name in floats and outputs[min(at, len(outputs) - 1)]:
                is_kept = name in self._flow.outputs or self._is_read_by_a_body(name)
                node.output[at] = self._retyper.write(name, _HALF, keep_name=not is_kept)
        for attribute in node.attribute if is_half and floats else ():
            if attribute.name == "to":
                attribute.i = _HALF
            elif attribute.name == "value" and attribute.t.data_type == _FLOAT:
                values = _narrowed(tensors.read(self._flow.model.tensor(attribute.t)))
                attribute.t.CopyFrom(onnx.numpy_helper.from_array(values))
        if is_half and floats and node.op_type == "ConstantOfShape" and not node.attribute:
            zero = onnx.numpy_helper.from_array(np.zeros(1, np.float16))
            node.attribute.append(onnx.helper.make_attribute("value", zero))
        self._nodes.append(node)

    def _is_read_by_a_body(self, name: str) -> bool:
        return any(
            any(protos.subgraphs(self._flow.nodes[i])) for i in self._flow.readers.get(name, ())
        )

    def _as(self, name: str, dtype: int) -> str:
        forms = self._retyper.forms(name)
        is_new = forms and dtype == _HALF and dtype not in forms
        if is_new and (stored := self._half_constant(name)):
            forms[dtype] = stored
        return self._retyper.read(name, dtype)

    def _half_constant(self, name: str) -> str | None:
        """A weight stored in float16, behind the same Transposes as before; None for any other."""
        flow, result = self._flow, self._retyper.name_for(name, _HALF)
        if name in flow.dynamic or name in self._overridable:
            return None
        node = flow.nodes[flow.position[name]] if name in flow.position else None
        if node is not None and node.op_type != "Constant":
            if node.op_type not in CARRIERS - {
                "DequantizeLinear",
                "CastLike",
            } or not self._is_float(node.input[0]):
                return None
            copy = protos.copied(node)
            copy.input[0], copy.output[0], copy.name = (
                self._as(node.input[0], _HALF),
                result,
                result,
            )
            if copy.op_type == "Cast":
                return str(copy.input[0])
            self._nodes.append(copy)
            return result
        if (stored := flow.stored(name)) is None:
            return None
        tensor = flow.model.tensor(stored)
        is_small = tensor.nbytes < tensors.LARGE_BYTES
        half = (
            ir.Tensor(_narrowed(tensors.read(tensor)))
            if is_small
            else tensors.ScaledTensor(tensor, (), ir.DataType.FLOAT16)
        )
        self._result.add_initializer(result, half)
        return result


def _narrowed(values: tensors.Array) -> tensors.Array:
    """What is beyond the range here is a bound that stands for none."""
    return np.asarray(
        np.where(np.isfinite(values), np.clip(values, -LARGEST_HALF, LARGEST_HALF), values),
        np.float16,
    )
