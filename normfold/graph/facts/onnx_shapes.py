"""Ask onnx about one node's outputs, keeping the symbols that pass through it."""

from functools import lru_cache
from typing import TypeAlias

import onnx
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.facts.dims import Dim
from normfold.graph.facts.facts import Facts

_Described: TypeAlias = tuple[int, tuple[int | str, ...] | None]


def infer(node: ir.Node, facts: Facts) -> list[dims.Typed]:
    if not nodes.op(node) or any(nodes.bodies(node)):
        return []
    symbols: dict[Dim, str] = {}
    described: list[_Described | None] = []
    data: list[tuple[int, bytes]] = []
    for index, value in enumerate(node.inputs):
        if value is None:
            described.append(None)
            continue
        dtype, shape = facts.dtype(value), facts.shape(value)
        if dtype is None:
            return []
        sizes = (
            d if isinstance(d, int) else symbols.setdefault(d, f"d{len(symbols)}")
            for d in shape or ()
        )
        described.append((dtype, None if shape is None else tuple(sizes)))
        is_parameter = dtype.is_integer() or node.op_type in ("Upsample", "Resize", "Range")
        if is_parameter and (array := facts.small(value, 64)) is not None:
            data.append((index, onnx.numpy_helper.from_array(array).SerializeToString()))
    attributes = tuple(_encoded(attribute) for attribute in node.attributes.values())
    found = _infer_with_onnx(
        node.op_type, facts.opset, attributes, tuple(described), tuple(data), len(node.outputs)
    )
    by_name = {name: dim for dim, name in symbols.items()}

    def named(size: int | str) -> Dim:
        return size if isinstance(size, int) else by_name.get(size) or dims.fresh()

    return [
        (ir.DataType(dtype) or None, None if sizes is None else tuple(map(named, sizes)))
        for dtype, sizes in found
    ]


def _encoded(attribute: ir.Attr) -> bytes:
    if attribute.type in (ir.AttributeType.INT, ir.AttributeType.INTS):
        return _encoded_ints(attribute.name, attribute.type, attribute.value)
    return bytes(ir.serde.serialize_attribute(attribute).SerializeToString())


@lru_cache(4096)
def _encoded_ints(name: str, kind: ir.AttributeType, value: int | tuple[int, ...]) -> bytes:
    return bytes(ir.serde.serialize_attribute(ir.Attr(name, kind, value)).SerializeToString())


@lru_cache(4096)
def _infer_with_onnx(
    op_type: str,
    opset: int,
    attributes: tuple[bytes, ...],
    inputs: tuple[_Described | None, ...],
    data: tuple[tuple[int, bytes], ...],
    output_count: int,
) -> list[_Described]:
    node = onnx.NodeProto(
        op_type=op_type,
        input=[f"in{index}" if given else "" for index, given in enumerate(inputs)],
        output=[f"out{index}" for index in range(output_count)],
        attribute=map(onnx.AttributeProto.FromString, attributes),
    )
    types = {
        name: onnx.helper.make_tensor_type_proto(*given)
        for name, given in zip(node.input, inputs)
        if given
    }
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(op_type, opset),
            node,
            types,
            {f"in{index}": onnx.TensorProto.FromString(tensor) for index, tensor in data},
            opset_imports=[onnx.helper.make_opsetid("", opset)],
        )
    except Exception:  # onnx raises several unrelated classes for a node it cannot make out.
        return []
    found: list[_Described] = []
    for name in node.output:
        tensor = inferred.get(name, onnx.TypeProto()).tensor_type
        sizes = tuple(
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param
            for dim in tensor.shape.dim
        )
        found.append((tensor.elem_type, sizes if tensor.HasField("shape") else None))
    return found
