"""Describe nodes and values as targets see them."""

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.dims import Shape
from normfold.graph.facts.facts import Facts
from normfold.targets.rules import Call, Sizes, TensorType


def call_of(node: ir.Node, facts: Facts) -> Call:
    inputs, outputs = (
        [type_of(value, facts) if value is not None and value.name else None for value in side]
        for side in (node.inputs, node.outputs)
    )
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    return Call(node.op_type, facts.opset, inputs, outputs, attributes, node.domain)


def of_norms(facts: Facts) -> list[Call]:
    """Many rules about these depend on their shapes, which a stored model does not tell."""
    present = nodes.walk(facts.model.graph)
    return [call_of(node, facts) for node in present if nodes.op(node) in nodes.FUSED_NORMS]


def type_of(value: ir.Value, facts: Facts) -> TensorType:
    dtype, shape = facts.dtype(value), facts.shape(value)
    return TensorType(
        dtype.name.lower() if dtype else "",
        None if shape is None else sizes(shape),
        is_constant=not facts.is_activation(value),
    )


def sizes(shape: Shape) -> Sizes:
    return tuple(dim if isinstance(dim, int) else None for dim in shape)
