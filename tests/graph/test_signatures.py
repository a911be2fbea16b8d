"""Equal constants are told from others by their contents."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import normfold
from normfold.io.tensors import LARGE_BYTES


def with_constants(*rows):
    nodes, name = [], "x"
    for index, row in enumerate(rows):
        value = numpy_helper.from_array(row)
        nodes.append(helper.make_node("Constant", [], [f"c{index}"], value=value))
        nodes.append(helper.make_node("Mul", [name, f"c{index}"], [name := f"y{index}"]))
    nodes.append(helper.make_node("Identity", [name], ["y"]))
    ports = [helper.make_tensor_value_info(n, TensorProto.FLOAT, row.shape) for n in "xy"]
    graph = helper.make_graph(nodes, "g", ports[:1], ports[1:])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def test_a_large_constant_node_may_come_twice():
    row = np.linspace(1, 2, LARGE_BYTES, dtype=np.float32)
    other = np.concatenate([row[:-1], row[:1]])
    assert normfold.check(with_constants(row, row), with_constants(row * row))
    assert normfold.check(with_constants(row, row), with_constants(row, other)).verdict == "differ"
