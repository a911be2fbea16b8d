"""Which nodes compute constants, and what those constants are."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.io import protos
from normfold.io.tensors import Array, Tensor
from normfold.remarks import Reason, Refusal

MAX_NEW_ELEMENTS = 1 << 26  # What one node may produce beyond the size of its inputs.

# Ops whose cost is bounded by the size of their inputs and outputs.
_EVALUABLE = (
    nodes.LAYOUT_OPS
    | nodes.CASTS
    | nodes.ARITHMETIC
    | nodes.UNARY_OPS
    | nodes.REDUCTIONS
    | nodes.FUSED_NORMS
    | {"Pow", "Max", "Min", "Sum", "Mean", "Mod", "Where", "Equal", "Less", "Greater", "And", "Or"}
    | {"Concat", "Split", "Slice", "Gather", "Expand", "Tile", "Pad", "ConstantOfShape", "Range"}
    | {"BatchNormalization", "LpNormalization", "GlobalAveragePool", "Sign", "Round"}
    | {"MatMul", "Gemm"}
) - protos.RANDOM_OPS

# The commonest ops, spared the start-up cost of onnx's reference evaluator.
_NUMPY: dict[str, Callable[..., Any]] = {
    "Identity": np.asarray,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Sqrt": np.sqrt,
    "Equal": np.equal,
    "Where": np.where,
}
_PLAIN_TYPES = {"float16", "float32", "float64", "int32", "int64", "bool"}
_MAX_MULTIPLICATIONS = 1 << 32  # A few seconds of NumPy.


def stored(value: ir.Value) -> Tensor | None:
    """The tensor of an initializer or a Constant node."""
    node = value.producer()
    if node is None:
        return value.const_value
    if nodes.op(node) != "Constant" or len(node.attributes) != 1:
        return None
    ((name, attribute),) = node.attributes.items()
    if name.startswith(("value_float", "value_int")):
        return ir.Tensor(np.array(attribute.value, np.float32 if "float" in name else np.int64))
    return attribute.value if name == "value" else None


def is_constant(node: ir.Node, known: set[ir.Value]) -> bool:
    kind = nodes.op(node)
    if kind == "Constant":
        tensor = stored(node.outputs[0])
        return tensor is not None and tensor.dtype != ir.DataType.STRING
    return kind in _EVALUABLE and known.issuperset(nodes.data_operands(node))


def evaluate(
    node: ir.Node, known: Mapping[ir.Value, Array], typed: dims.Typed, opset: int
) -> list[Array]:
    inputs = [known[value] for value in nodes.data_operands(node)]
    output = node.outputs[0]
    shape, dtype = dims.static(typed[1]), typed[0]
    cannot = f"the {node.op_type} that makes '{output.name}' cannot be computed ahead of time"
    if shape is None or dtype is None:
        raise Refusal(Reason.WEIGHT_IS_COMPUTED, cannot)
    size = math.prod(shape)
    work = size * max(inputs[0].shape[-2:], default=1) if node.op_type in nodes.LINEAR_OPS else 0
    if size > MAX_NEW_ELEMENTS + sum(a.size for a in inputs) or work > _MAX_MULTIPLICATIONS:
        raise Refusal(
            Reason.TOO_LARGE,
            f"'{output.name}' has {size} elements, past the limit for computed constants",
        )
    try:
        with np.errstate(all="ignore"):
            results = [np.asarray(item) for item in _compute(node, inputs, shape, dtype, opset)]
    except Exception as error:  # The reference evaluator raises whatever numpy does.
        raise Refusal(Reason.WEIGHT_IS_COMPUTED, cannot) from error
    if len(results) < len(node.outputs) or results[0].shape != shape:
        raise Refusal(Reason.WEIGHT_IS_COMPUTED, cannot)
    return [results[0].astype(dtype.numpy(), copy=False), *results[1:]]


def _compute(
    node: ir.Node, inputs: list[Array], shape: tuple[int, ...], dtype: ir.DataType, opset: int
) -> list[Any]:
    kind = node.op_type
    if kind in _NUMPY:
        return [_NUMPY[kind](*inputs)]
    if kind in nodes.RESHAPES:
        return [inputs[0].reshape(shape)]
    if kind == "Expand":
        return [np.broadcast_to(inputs[0], shape)]
    if kind in nodes.CASTS and dtype.numpy().name in _PLAIN_TYPES:
        return [inputs[0].astype(dtype.numpy())]
    if kind == "BatchNormalization":
        return _batch_norm(node, inputs)
    from onnx.reference import ReferenceEvaluator

    proto = ir.serde.serialize_node(node)
    if kind == "CastLike":
        inputs = [*inputs, np.zeros((), dtype.numpy())]
    feeds = dict(zip(filter(None, proto.input), inputs))
    graph = onnx.helper.make_graph(
        [proto],
        "constant",
        [onnx.ValueInfoProto(name=name) for name in feeds],
        [onnx.ValueInfoProto(name=name) for name in proto.output],
    )
    return list(ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds))


def _batch_norm(node: ir.Node, inputs: list[Array]) -> list[Array]:
    # onnx's reference evaluator gets old versions of this op wrong.
    x, *vectors = (array.astype(np.float64) for array in inputs)
    scale, bias, mean, variance = (v.reshape(-1, *[1] * (x.ndim - 2)) for v in vectors)
    if any(map(nodes.is_used, node.outputs[1:])):
        raise ValueError("the running statistics are read")
    if nodes.is_training(node):
        axes = (0, *range(2, x.ndim))
        mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    normalized = (x - mean) / np.sqrt(variance + nodes.epsilon(node)) * scale + bias
    return [normalized] * len(node.outputs)
