"""Variants of a model and its inputs that differ from the original by rounding alone."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto

from normfold.io import protos, tensors
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import Array
from normfold.options import Feeds

_MAX_VECTOR = 1 << 16  # Longer than any scale or bias; such constants are copied.
_SHORT_SUM = 1024  # Up to this length, the order of a sum matters less than other rounding.
_ERROR_PER_STEP = 2.0**-24 / 4  # The roundings of N additions make a random walk of √N steps.


def nudged(array: Array, rng: np.random.Generator, units: int = 1) -> Array:
    """Each element moved by some units in the last place, up or down."""
    step = float(tensors.limits(ir.DataType.from_numpy(array.dtype)).eps) * 0.75 * units
    signs = rng.integers(0, 2, array.shape, np.int8) * 2 - 1
    with np.errstate(over="ignore"):
        moved = (array.astype(np.float64) * (1 + step * signs)).astype(array.dtype)
    return np.where(np.isfinite(moved), moved, array)


def nudged_feeds(feeds: Feeds, rng: np.random.Generator) -> Feeds:
    return {
        name: nudged(value, rng)
        if tensors.is_float(value) and not tensors.looks_exact(value.flat[:4096])
        else value
        for name, value in feeds.items()
    }


def with_nudged_vectors(
    model: StoredModel, rng: np.random.Generator, units: int = 1
) -> StoredModel:
    proto = protos.copied(model.proto)
    zooms = {
        n for node in proto.graph.node if node.op_type in ("Resize", "Upsample") for n in node.input
    }
    for name, tensor in _named_tensors(proto.graph):
        lengths = [length for length in tensor.dims if length != 1]
        is_vector = len(lengths) == 1 and lengths[0] <= _MAX_VECTOR
        if is_vector and tensor.data_type in tensors.FLOAT_TYPES and name not in zooms:
            array = tensors.read(model.tensor(tensor))
            if array.size > 5 or not tensors.looks_exact(array):
                moved = nudged(array, rng, units if array.itemsize > 2 else 1)
                tensor.CopyFrom(onnx.numpy_helper.from_array(moved, tensor.name))
    return StoredModel(proto, model.weights)


def _named_tensors(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        if node.op_type == "Constant":
            yield from ((node.output[0], a.t) for a in node.attribute if a.name == "value")
        for body in protos.subgraphs(node):
            yield from _named_tensors(body)


def with_shaken_sums(stored: StoredModel) -> StoredModel:
    """Long means and sums, each moved by the error that adding term after term typically makes.

    Another model, or another kernel, may add in that order even if the reference does not.
    """
    model = protos.copied(stored.proto)
    writer = _Writer(model.graph, stored.opset)
    sums = {"GlobalAveragePool", "ReduceMean", *["ReduceSum"] * (stored.opset >= 15)}
    for node in [node for node in model.graph.node if node.domain in protos.STANDARD_DOMAINS]:
        if node.op_type in sums:
            y, node.output[0] = node.output[0], f"{node.output[0]}/plain"
            # Narrowed on its own, the error of a sum of integers is 0.
            error = writer.narrow(writer.error(node.input[0], node.output[0]), node.output[0])
            writer.add("Add", node.output[0], error)
            model.graph.node[-1].output[0] = y
    return StoredModel(model, stored.weights)


class _Writer:
    """Appends nodes in any order, since onnxruntime sorts them."""

    def __init__(self, graph: onnx.GraphProto, opset: int) -> None:
        self._graph, self._opset = graph, opset

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"normfold/exact_{len(self._graph.node)}"
        self._graph.node.append(onnx.helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def narrow(self, value: str, like: str) -> str:
        if self._opset >= 15:
            return self.add("CastLike", value, like)
        return self.add("Cast", value, to=TensorProto.FLOAT)

    def error(self, terms: str, total: str) -> str:
        add, double = self.add, TensorProto.DOUBLE
        count = add("Div", *(add("Cast", add("Size", v), to=double) for v in (terms, total)))
        steps = add("Relu", add("Sub", add("Sqrt", count), self._constant(_SHORT_SUM**0.5)))
        wide = add("Cast", total, to=double)
        chance = add("Sin", add("Mul", wide, self._constant(1e9)))
        error = add("Mul", add("Mul", steps, self._constant(_ERROR_PER_STEP)), chance)
        return add("Mul", wide, error)

    def _constant(self, values: float) -> str:
        return self.add("Constant", value=onnx.numpy_helper.from_array(np.array(values)))
