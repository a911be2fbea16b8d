"""Write a few nodes as a formula, and make a model of them."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from normfold.io.tensors import Array
from normfold.ops.record import CHANNELS_LAST_DOMAIN

MICROSOFT = "com.microsoft"
_FROM_OPSET_23 = {"RMSNormalization", "Attention", "RotaryEmbedding"}
_USUAL_OPSET = 21  # From 22 on, MaxPool and InstanceNormalization have no CUDA kernel.


def noise(shape: Sequence[int], dtype: str, seed: int) -> Array:
    """Standard normal values. A large tensor repeats them, as drawing takes longer than timing."""
    return np.resize(_drawn(dtype, seed), shape)


@lru_cache(64)
def _drawn(dtype: str, seed: int) -> Array:
    return np.random.default_rng(seed).standard_normal(100_003).astype(dtype)


class Graph:
    """`g.Relu(x)` adds a standard op, and `g.own("Gelu", x)` one of onnxruntime's."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.inputs: dict[str, tuple[tuple[int, ...], str]] = {}  # Their shapes and types.
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []

    def input(self, *shape: int, dtype: str = "") -> str:
        self.inputs[name := f"x{len(self.inputs)}"] = shape, dtype or self.dtype
        return name

    def constant(self, values: Any, dtype: str = "") -> str:
        array = np.asarray(values, dtype or self.dtype)
        self._weights.append(numpy_helper.from_array(array, name := f"w{len(self._weights)}"))
        return name

    def ints(self, *values: int) -> str:
        return self.constant(values, "int64")

    def weight(self, *shape: int, dtype: str = "") -> str:
        return self.constant(noise(shape, dtype or self.dtype, 100 + len(self._weights)), dtype)

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        return partial(self._add, op_type)

    def own(self, op_type: str, *inputs: str, **attributes: Any) -> Any:
        return self._add(op_type, *inputs, domain=MICROSOFT, **attributes)

    def _add(self, op_type: str, *inputs: str, outputs: Sequence[int] = (0,), **given: Any) -> Any:
        """Of the op's optional results, only those at the places `outputs` are asked for."""
        names = [""] * (max(outputs) + 1)
        for index in outputs:
            names[index] = f"t{len(self._nodes)}_{index}"
        self._nodes.append(helper.make_node(op_type, inputs, names, **given))
        return names[0] if len(names) == 1 else list(filter(None, names))

    def feeds(self) -> dict[str, Array]:
        return {name: noise(*kind, seed) for seed, (name, kind) in enumerate(self.inputs.items())}

    def model(self, results: str | Sequence[str], copies: int = 1) -> onnx.ModelProto:
        """The copies of the nodes share their inputs and weights. A node is named as its result."""
        results = [results] if isinstance(results, str) else results
        made = {name for node in self._nodes for name in node.output if name}
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(t)), shape)
            for name, (shape, t) in self.inputs.items()
        ]
        graph = helper.make_graph([], "g", inputs, [], self._weights)
        for copy in range(copies):
            graph.output.extend(onnx.ValueInfoProto(name=f"{name}/{copy}") for name in results)
            for node in self._nodes:
                graph.node.append(node)
                for names in (graph.node[-1].input, graph.node[-1].output):
                    names[:] = [f"{name}/{copy}" if name in made else name for name in names]
                graph.node[-1].name = graph.node[-1].output[0]
        is_new = any(node.op_type in _FROM_OPSET_23 and not node.domain for node in self._nodes)
        opsets = {"": 23 if is_new else _USUAL_OPSET, MICROSOFT: 1}
        if any(node.domain == CHANNELS_LAST_DOMAIN for node in self._nodes):
            opsets[CHANNELS_LAST_DOMAIN] = opsets[""]
        imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=10)


Form = Callable[[Graph], str | Sequence[str]]
"""One way to compute something: it adds its nodes, and returns their results."""
