"""Refuse damaged models as they are loaded, so that the rest of the code may trust their structure.

This is laxer than onnx's checker on purpose: many models that fail that one run well.
"""

import math
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple, cast

import onnx
import onnx_ir as ir

from normfold.errors import InputError
from normfold.io import protos

MAX_SUBGRAPH_DEPTH = 24  # Protobuf refuses to parse much deeper nesting.
_NUMERIC_TYPES = frozenset(ir.DataType) - {ir.DataType.UNDEFINED, ir.DataType.STRING}


class _Damage(Exception):
    """What is wrong with a model; `validate` adds which model it is."""


class _Signature(NamedTuple):
    """What an op's schema demands of a node."""

    inputs: range
    outputs: range
    required_inputs: tuple[int, ...]
    attribute_types: dict[str, int]
    required_attributes: frozenset[str]


def validate(
    model: onnx.ModelProto, label: str, unread_bytes: Mapping[int, int] | None = None
) -> None:
    """`unread_bytes` gives the data size of initializers that were left in the file, by index."""
    opset, newest = protos.standard_opset(model), onnx.defs.onnx_opset_version()
    if opset > newest or model.ir_version > onnx.IR_VERSION:
        raise InputError(
            f"{label} uses opset {opset} and IR version {model.ir_version}, newer than the "
            f"installed onnx {onnx.__version__} knows (opset {newest}, IR {onnx.IR_VERSION}); "
            "upgrade onnx and onnxruntime, or export at a lower opset"
        )
    if model.training_info:
        raise InputError(f"{label} is a training program; export its inference graph alone")
    try:
        if not model.opset_import or model.ir_version < 3 or not model.graph.output:
            raise _Damage("its outputs, opset or IR version are missing")
        _require_text(entry.domain for entry in model.opset_import)
        _check_graph(model.graph, [], opset)
        attributes = (item for node in protos.walk(model.graph.node) for item in node.attribute)
        if any(item.ref_attr_name or not item.type for item in attributes):
            raise _Damage("an attribute has no type or no value")
        for function in model.functions:
            _check_nodes(function.node, set(function.input), function.output, [], opset)
        for index, tensor in enumerate(protos.all_tensors(model)):
            _check_tensor(tensor, (unread_bytes or {}).get(index))
    except _Damage as damage:
        raise damaged(label, str(damage)) from None


def damaged(label: str, cause: str) -> InputError:
    return InputError(f"{label} is truncated or damaged: {cause}; export or download it again")


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def data_bytes(tensor: onnx.TensorProto) -> int:
    if tensor.data_type not in _NUMERIC_TYPES:
        return 0
    return int(-(-math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth // 8))


def _require_text(names: Iterable[Any]) -> None:
    # Protobuf hands back bytes where a string field is not UTF-8.
    if not all(isinstance(name, str) for name in names):
        raise _Damage("a name is not valid text")


def _check_tensor(tensor: onnx.TensorProto, unread_bytes: int | None) -> None:
    _require_text(item for entry in tensor.external_data for item in (entry.key, entry.value))
    count = math.prod(tensor.dims)
    if min(tensor.dims, default=0) < 0 or len(tensor.dims) > 32:
        fits = False
    elif tensor.data_type not in _NUMERIC_TYPES:
        fits = tensor.data_type == ir.DataType.STRING and len(tensor.string_data) == count
        fits = fits and unread_bytes is None and not protos.is_external(tensor)
    elif protos.is_external(tensor):
        fits = unread_bytes is None
    elif unread_bytes is not None or tensor.HasField("raw_data"):
        fits = (unread_bytes or len(tensor.raw_data)) == data_bytes(tensor)
    else:
        dtype = ir.DataType(tensor.data_type)
        stored = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(dtype)))
        parts = 2 if dtype.name.startswith("COMPLEX") else 1
        fits = stored == (data_bytes(tensor) if dtype.bitwidth in (2, 4) else count * parts)
    if not fits:
        raise _Damage(f"the data of tensor {tensor.name!r} does not match its shape and type")


def _check_graph(graph: onnx.GraphProto, outer: list[set[str]], opset: int) -> None:
    if len(outer) > MAX_SUBGRAPH_DEPTH:
        raise InputError(
            f"the model nests subgraphs more than {MAX_SUBGRAPH_DEPTH} deep, which is "
            "normfold's limit; flatten its control flow"
        )
    if outer and graph.sparse_initializer:
        raise InputError("sparse initializers in subgraphs are not supported; store them densely")
    given = {item.name for item in graph.input} | {item.name for item in graph.initializer}
    given.update(sparse.values.name for sparse in graph.sparse_initializer)
    if "" in given:
        raise _Damage("an input or initializer has no name")
    _check_nodes(graph.node, given, [output.name for output in graph.output], outer, opset)


def _check_nodes(
    nodes: Iterable[onnx.NodeProto],
    defined: set[str],
    outputs: Iterable[str],
    outer: list[set[str]],
    opset: int,
) -> None:
    wanted = set(outputs)
    bodies: list[onnx.GraphProto] = []
    if "" in wanted:
        raise _Damage("an output has no name")
    for node in nodes:
        _require_text((node.name, node.op_type, node.domain))
        for name in filter(None, node.output):
            if name in defined:
                raise _Damage(f"two nodes write {name!r}")
            defined.add(name)
        wanted.update(node.input)
        bodies += protos.subgraphs(node)
        if node.domain in protos.STANDARD_DOMAINS:
            _check_signature(node, opset)
    _require_text(defined)
    unknown = wanted - defined - {""}
    if missing := [name for name in unknown if not any(name in scope for scope in outer)]:
        raise _Damage(f"nothing produces {min(missing, key=repr)!r}")
    for body in bodies:
        _check_graph(body, [*outer, defined], opset)


def _check_signature(node: onnx.NodeProto, opset: int) -> None:
    if opset < 1:
        raise _Damage("it does not say which opset it uses")
    if (signature := _signature(node.op_type, opset)) is None:
        return
    inputs = node.input
    types = {attribute.name: attribute.type for attribute in node.attribute}
    _require_text(types)
    if not (
        len(inputs) in signature.inputs
        and len(node.output) in signature.outputs
        and all(inputs[index] for index in signature.required_inputs)
        and signature.required_attributes <= types.keys()
        and all(signature.attribute_types.get(name, kind) == kind for name, kind in types.items())
    ):
        raise _Damage(f"{node.op_type} node {node.name!r} does not fit that op at opset {opset}")


@cache
def _signature(op_type: str, opset: int) -> _Signature | None:
    if not onnx.defs.has(op_type, opset):
        return None
    schema = onnx.defs.get_schema(op_type, opset)
    optional = onnx.defs.OpSchema.FormalParameterOption.Optional
    formals = enumerate(schema.inputs[: schema.min_input])
    return _Signature(
        range(schema.min_input, schema.max_input + 1),
        # torch writes the five outputs of a training BatchNormalization at any opset.
        range(schema.min_output, 6 if op_type == "BatchNormalization" else schema.max_output + 1),
        tuple(index for index, formal in formals if formal.option != optional),
        {name: int(cast(int, found.type)) for name, found in schema.attributes.items()},
        frozenset(name for name, attribute in schema.attributes.items() if attribute.required),
    )
