"""How coarse the numbers behind each output are. Limits belong to tensors, not to models."""

from typing import NamedTuple

import onnx
import onnx_ir as ir

from normfold.graph.dataflow import Dataflow
from normfold.graph.halves import half_types, has_halves
from normfold.io import protos, tensors
from normfold.io.stored_model import StoredModel


class Precision(NamedTuple):
    """Of two, the smaller is the finer."""

    is_quantized: bool
    epsilon: float
    dtype: ir.DataType

    @classmethod
    def of(cls, dtype: int, is_quantized: bool = False) -> "Precision":
        known = ir.DataType(dtype)
        return cls(is_quantized, float(tensors.limits(known).eps), known)

    @property
    def is_coarse(self) -> bool:
        return self.is_quantized or self.dtype in tensors.HALF_TYPES


def by_output(model: StoredModel) -> dict[str, Precision]:
    """The coarsest rounding that the activations pass through on their way to each."""
    graph = model.proto.graph
    flow = Dataflow(model, (info.name for info in graph.input))
    usual = Precision.of(_usual_type(model.proto))
    halves = {dtype: Precision.of(dtype) for dtype in set(flow.halves.values())}
    found = {name: halves[flow.halves[name]] for name in flow.inputs if name in flow.halves}
    for node, reads in zip(flow.nodes, flow.reads):
        if not flow.dynamic.intersection(node.output):
            continue
        met = [found[name] for name in reads if name in found]
        met += [halves[flow.halves[name]] for name in node.output if name in flow.halves]
        for body in protos.subgraphs(node):
            met += map(Precision.of, set(half_types(body, model.opset, flow.halves).values()))
        quantizes = any(map(protos.is_quantizer, protos.walk([node])))
        if met or quantizes:
            coarsest = max([usual, *met], key=lambda item: item.epsilon)
            is_quantized = quantizes or any(item.is_quantized for item in met)
            found.update(dict.fromkeys(node.output, coarsest._replace(is_quantized=is_quantized)))
    return {name: found.get(name, usual) for name in flow.outputs}


def of(model: StoredModel) -> ir.DataType:
    """The coarsest float type on the way to any output."""
    if not has_halves(model.proto):
        return _usual_type(model.proto)
    found = by_output(model).values()
    return max(found, key=lambda item: item.epsilon, default=Precision.of(ir.DataType.FLOAT)).dtype


def _usual_type(model: onnx.ModelProto) -> ir.DataType:
    """float64 only if nothing passes through float32."""
    used = {info.type.tensor_type.elem_type for info in (*model.graph.input, *model.graph.output)}
    casts = (node for node in protos.all_nodes(model) if node.op_type == "Cast")
    used.update(a.i for node in casts for a in node.attribute if a.name == "to")
    is_double = ir.DataType.DOUBLE in used and ir.DataType.FLOAT not in used
    return ir.DataType.DOUBLE if is_double else ir.DataType.FLOAT
