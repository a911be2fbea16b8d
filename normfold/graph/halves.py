"""Which tensors of a stored model are float16 or bfloat16.

onnx's inference stops at the first op that it does not know, and is slow. This follows the ops'
type variables instead, so a half-precision weight tells the type of its neighbours too.
"""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from functools import cache

import onnx

from normfold.io import protos
from normfold.io.tensors import HALF_TYPES
from normfold.ops import table
from normfold.ops.record import Trait

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
# The type variables of the inputs and the outputs of onnxruntime's own norms.
_ONNXRUNTIME_VARIABLES = {
    "SimplifiedLayerNormalization": (["T", "V"], ["V", "U"]),
    "SkipLayerNormalization": (["T"], ["T", "U", "U", "T"]),
    "SkipSimplifiedLayerNormalization": (["T"], ["T", "U", "U", "T"]),
}


def half_types(
    graph: onnx.GraphProto, opset: int, outer: Mapping[str, int] | None = None
) -> dict[str, int]:
    """The type of each such tensor of one sorted graph. `outer` has those of the graphs around."""
    found: dict[str, int] = {}
    declared = (*graph.input, *graph.value_info, *graph.output)
    for name, dtype in (
        *((info.name, info.type.tensor_type.elem_type) for info in declared),
        *((tensor.name, tensor.data_type) for tensor in graph.initializer),
    ):
        if dtype in HALF_TYPES:
            found[name] = dtype
    known = ChainMap(found, dict(outer or {}))
    for node in graph.node:
        if node.domain in protos.STANDARD_DOMAINS or node.op_type in _ONNXRUNTIME_VARIABLES:
            _follow(node, opset, known)
        elif Trait.LIKE_ITS_INPUT | Trait.FLOAT16 in table.of(node) and node.input[0] in known:
            found.update(dict.fromkeys(node.output, known[node.input[0]]))
    found.pop("", None)
    return found


def has_halves(model: onnx.ModelProto) -> bool:
    if any(info.type.tensor_type.elem_type in HALF_TYPES for info in model.graph.input):
        return True
    if any(tensor.data_type in HALF_TYPES for tensor in model.graph.initializer):
        return True
    return any(_stated_type(node) in HALF_TYPES for node in protos.all_nodes(model))


def _stated_type(node: onnx.NodeProto) -> int:
    for attribute in node.attribute:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i:
            return int(attribute.i)
        if attribute.name == "value":
            return int(attribute.t.data_type)
    return 0


def _follow(node: onnx.NodeProto, opset: int, known: MutableMapping[str, int]) -> None:
    if stated := _stated_type(node):
        if stated in HALF_TYPES and node.op_type != "SequenceEmpty":
            known[node.output[0]] = stated
        return
    for body in protos.subgraphs(node):
        inner = half_types(body, opset, known)
        for name, info in zip(reversed(node.output), reversed(body.output)):
            if info.name in inner:
                known[name] = inner[info.name]
    inputs, outputs = _type_variables(node.op_type, opset)
    named = [*_paired(node.input, inputs), *_paired(node.output, outputs)]
    bound = {variable: known[name] for name, variable in named if name in known}
    if node.op_type == "DequantizeLinear" and node.input[1] in known:
        known[node.output[0]] = known[node.input[1]]
    known.update((name, bound[v]) for name, v in named if v in bound and name not in known)


def _paired(names: Sequence[str], variables: Sequence[str]) -> list[tuple[str, str]]:
    """The last variable stands for any further names."""
    pairs = zip(names, [*variables, *[*variables[-1:]] * len(names)])
    return [(name, variable) for name, variable in pairs if name and variable]


@cache
def _type_variables(op_type: str, opset: int) -> tuple[list[str], list[str]]:
    if op_type in _ONNXRUNTIME_VARIABLES:
        return _ONNXRUNTIME_VARIABLES[op_type]
    if not onnx.defs.has(op_type, opset):
        return [], []
    schema = onnx.defs.get_schema(op_type, opset)
    inputs, outputs = (
        [formal.type_str if formal.is_homogeneous else "" for formal in side]
        for side in (schema.inputs, schema.outputs)
    )
    return inputs, outputs
