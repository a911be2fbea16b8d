"""Put one fault into a model, anywhere but in a norm. Many show only on unusual inputs."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import onnx
from onnx import helper, numpy_helper

Fault = Callable[[onnx.GraphProto], None]
"""Raises `LookupError` if the graph has no place for it."""


def _middle(
    graph: onnx.GraphProto, op_type: str, fits: Callable[[onnx.NodeProto], object] = bool
) -> onnx.NodeProto:
    found = [node for node in graph.node if node.op_type == op_type and fits(node)]
    return found[len(found) // 2]


def _constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    made = {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    return made | {tensor.name: tensor for tensor in graph.initializer}


def _operand(
    op_type: str, index: int, change: Callable[[np.ndarray], np.ndarray], graph: onnx.GraphProto
) -> None:
    stored = _constants(graph)
    node = _middle(graph, op_type, lambda node: stored.keys() & node.input[index : index + 1])
    old = numpy_helper.to_array(stored[node.input[index]])
    if np.array_equal(new := np.asarray(change(old.copy()), old.dtype), old):
        raise LookupError
    node.input[index] = "faulty"
    graph.initializer.append(numpy_helper.from_array(new, "faulty"))


def _one_element(weight: np.ndarray) -> np.ndarray:
    weight.flat[weight.size // 3] += 2 * weight.std()
    return weight


def _swap(old: str, new: str, graph: onnx.GraphProto) -> None:
    node = _middle(graph, old)
    node.op_type = new


def _attribute(op_type: str, name: str, old: object, new: object, graph: onnx.GraphProto) -> None:
    def find(node: onnx.NodeProto) -> list[onnx.AttributeProto]:
        return [
            a for a in node.attribute if a.name == name and helper.get_attribute_value(a) == old
        ]

    find(_middle(graph, op_type, find))[0].CopyFrom(helper.make_attribute(name, new))


def _cap(graph: onnx.GraphProto, name: str, limit: np.generic) -> None:
    first = min(index for index, node in enumerate(graph.node) if name in node.input)
    for node in graph.node:
        node.input[:] = ["capped" if item == name else item for item in node.input]
    graph.initializer.append(numpy_helper.from_array(np.asarray(limit), "cap"))
    graph.node.insert(first, helper.make_node("Min", [name, "cap"], ["capped"]))


def _cap_pixels(graph: onnx.GraphProto) -> None:
    floats = [info for info in graph.input if info.type.tensor_type.elem_type == 1]
    _cap(graph, floats[0].name, np.float32(127))


def _cap_activation(graph: onnx.GraphProto) -> None:
    _cap(graph, _middle(graph, "Relu").output[0], np.float32(500))


def _cap_ids(graph: onnx.GraphProto) -> None:
    stored = _constants(graph)
    node = _middle(
        graph, "Gather", lambda n: n.input[0] in stored and stored[n.input[0]].dims[:1] > [999]
    )
    _cap(graph, node.input[1], np.int64(stored[node.input[0]].dims[0] - 2))


def _cap_positions(graph: onnx.GraphProto) -> None:
    if graph.input[0].type.tensor_type.shape.dim[1].dim_value:
        raise LookupError  # With a fixed length it would be no fault.
    tables = {name for name, tensor in _constants(graph).items() if tensor.dims[:1] == [512]}
    lookups = [n.input[1] for n in graph.node if n.op_type == "Gather" and n.input[0] in tables]
    _cap(graph, lookups[0] if lookups else _middle(graph, "Range").output[0], np.int64(300))


FAULTS: dict[str, Fault] = {
    "Conv weight +0.1%": partial(_operand, "Conv", 1, lambda w: w * 1.001),
    "one Conv weight": partial(_operand, "Conv", 1, _one_element),
    "Conv bias dropped": partial(_operand, "Conv", 2, np.zeros_like),
    "padding shifted": partial(_attribute, "Conv", "pads", [1, 1, 1, 1], [0, 0, 2, 2]),
    "one MatMul weight": partial(_operand, "MatMul", 1, _one_element),
    "MatMul rows rolled": partial(_operand, "MatMul", 1, lambda w: np.roll(w, 1, 0)),
    "Erf as Tanh": partial(_swap, "Erf", "Tanh"),
    "Relu as LeakyRelu": partial(_swap, "Relu", "LeakyRelu"),
    "Sigmoid as HardSigmoid": partial(_swap, "Sigmoid", "HardSigmoid"),
    "mean pool as max": partial(_swap, "GlobalAveragePool", "GlobalMaxPool"),
    "Resize linear": partial(_attribute, "Resize", "mode", b"nearest", "linear"),
    "Softmax axis": partial(_attribute, "Softmax", "axis", -1, -2),
    "Clip at 7": partial(_operand, "Clip", 2, lambda most: most + 1),
    "pixels capped": _cap_pixels,
    "activation capped": _cap_activation,
    "last id clamped": _cap_ids,
    "positions clamped": _cap_positions,
}


def faulty_copies(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.ModelProto]]:
    """One for each fault that the model has a place for."""
    for name, fault in FAULTS.items():
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        try:
            fault(copy.graph)
        except LookupError:
            continue
        yield name, copy
