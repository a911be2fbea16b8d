"""Make a CPU round to float16 and bfloat16 after every op, as hardware with those types does.

onnxruntime runs chains of float16 ops in float32, which hides overflow, and has hardly any bfloat16
kernels. Inside one op the arithmetic stays float32, as it does in a GPU's kernels.
"""

from collections.abc import Mapping

import onnx
from onnx import TensorProto

from normfold.graph import nodes
from normfold.graph.halves import half_types
from normfold.graph.retype import Retyper
from normfold.io import protos, tensors
from normfold.io.stored_model import StoredModel

_FLOAT, _FLOAT16, _BFLOAT16 = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16
INNER = "/normfold_float32"  # Ends the name that a float16 input or output has inside `in_float32`.
_ROUNDS = "normfold: rounds"  # Marks the Casts to bfloat16 that widening must keep.
# These move or make numbers without computing any.
_EXACT = (
    nodes.LAYOUT_OPS
    | {"Gather", "GatherND", "GatherElements", "Slice", "Split", "Concat", "Expand", "Tile", "Pad"}
    | {"Where", "Trilu", "Constant", "ConstantOfShape", "EyeLike", "If", "Loop", "Scan"}
    | {"SequenceAt", "ConcatFromSequence", "OptionalGetElement"}
)
# These take their output's type from somewhere else than their inputs' values.
_SELF_TYPED = nodes.CASTS | protos.RANDOM_OPS - {"Dropout"} | {"DequantizeLinear"}


def emulate(model: onnx.ModelProto, stored: StoredModel, *, float16: bool, bfloat16: bool) -> None:
    """Round the types that are asked for. bfloat16 tensors become float32 either way."""
    rounded: set[int] = {
        dtype for dtype, is_on in ((_FLOAT16, float16), (_BFLOAT16, bfloat16)) if is_on
    }
    _round(model.graph, stored.opset, rounded, {})
    _widen(model.graph, stored, {_BFLOAT16})


def in_float32(stored: StoredModel) -> StoredModel:
    """The same weights, with no half precision between the inputs and the outputs."""
    model = protos.copied(stored.proto)
    graph = model.graph
    halves, weights = half_types(graph, stored.opset), {tensor.name for tensor in graph.initializer}
    inputs, outputs = (
        [info for info in side if halves.get(info.name) == _FLOAT16 and info.name not in weights]
        for side in (graph.input, graph.output)
    )
    inner = {info.name: info.name + INNER for info in (*inputs, *outputs)}
    _widen(graph, stored, {_FLOAT16, _BFLOAT16})
    protos.rename(graph, inner)
    for info in inputs:
        graph.node.insert(0, _cast(info.name, inner[info.name], _FLOAT))
    graph.node.extend(_cast(inner[info.name], info.name, _FLOAT16) for info in outputs)
    for info in (*inputs, *outputs):
        info.type.tensor_type.elem_type = _FLOAT16
    return StoredModel(model, stored.weights)


def _round(
    graph: onnx.GraphProto, opset: int, rounded: set[int], outer: Mapping[str, int], depth: int = 0
) -> None:
    types = {**outer, **half_types(graph, opset, outer)}
    halves = {name: dtype for name, dtype in types.items() if dtype == _FLOAT16}
    retyper = Retyper(halves.get, f"normfold_{depth}_")
    for node in map(protos.copied, graph.node):
        for body in protos.subgraphs(node):
            _round(body, opset, rounded, types, depth + 1)
        computes = node.domain in protos.STANDARD_DOMAINS and node.op_type not in _EXACT
        dtype = types.get(node.output[0]) if computes and node.output else None
        takes_halves = node.op_type not in _SELF_TYPED and not halves.keys().isdisjoint(node.input)
        if dtype == _BFLOAT16 and dtype in rounded:
            retyper.nodes += _rounded_to_bfloat16(node, types)
        elif dtype in rounded and takes_halves:
            # onnxruntime drops only those Casts that it has inserted itself.
            results = [name for name in node.output if name in halves]
            node.input[:] = [retyper.read(name, _FLOAT) for name in node.input]
            node.output[:] = [retyper.write(n, _FLOAT) if n in halves else n for n in node.output]
            retyper.nodes.append(node)
            for name in results:
                retyper.round(name)
        else:
            retyper.nodes.append(node)
    del graph.node[:]
    graph.node.extend(retyper.nodes)


def _cast(source: str, result: str, to: int) -> onnx.NodeProto:
    return onnx.helper.make_node("Cast", [source], [result], to=to)


def _rounded_to_bfloat16(node: onnx.NodeProto, types: Mapping[str, int]) -> list[onnx.NodeProto]:
    after = []
    for index, name in enumerate(node.output):
        if types.get(name) == _BFLOAT16:
            node.output[index], narrow = f"{name}/normfold_wide", f"{name}/normfold_narrow"
            after += [_cast(node.output[index], narrow, _BFLOAT16), _cast(narrow, name, _FLOAT)]
            after[-2].doc_string = _ROUNDS
    return [node, *after]


def _widen(graph: onnx.GraphProto, stored: StoredModel, narrow: set[int]) -> None:
    for info in (*graph.input, *graph.output, *graph.value_info):
        if info.type.tensor_type.elem_type in narrow:
            info.type.tensor_type.elem_type = _FLOAT
    for node in graph.node:
        for attribute in () if node.doc_string == _ROUNDS else node.attribute:
            if attribute.name in ("to", "dtype", "output_dtype") and attribute.i in narrow:
                attribute.i = _FLOAT
            elif attribute.t.data_type in narrow:
                _widen_tensor(attribute.t, stored)
        for body in protos.subgraphs(node):
            _widen(body, stored, narrow)
    inputs = {info.name for info in graph.input}
    for tensor in graph.initializer:
        if tensor.data_type not in narrow:
            continue
        if protos.is_external(tensor) and tensor.name not in inputs:  # It stays in its file.
            name, tensor.name = tensor.name, f"{tensor.name}/normfold_narrow"
            graph.node.insert(0, _cast(tensor.name, name, _FLOAT))
        else:
            _widen_tensor(tensor, stored)


def _widen_tensor(tensor: TensorProto, stored: StoredModel) -> None:
    wide = tensors.read(stored.tensor(tensor)).astype("float32")
    tensor.CopyFrom(onnx.numpy_helper.from_array(wide, tensor.name))
