"""Spell ai.onnx.ml's Scaler as the affine that it is, where a dense layer can then take it in."""

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Patch, constant, make
from normfold.passes.jobs import rule


@rule
def respell_scaler(node: ir.Node, facts: Facts) -> Patch | None:
    """Scaler(x) == (x − offset)·scale."""
    if (node.domain, node.op_type) != ("ai.onnx.ml", "Scaler") or not facts.opset:
        return None
    x, reader = nodes.operand(node), nodes.sole_reader(node.outputs[0])
    while reader is not None and nodes.op(reader) in ("Cast", "Identity"):
        reader = nodes.sole_reader(reader.outputs[0])
    offset, scale = (nodes.attribute(node, name) for name in ("offset", "scale"))
    is_plain = facts.dtype(x) == ir.DataType.FLOAT and facts.rank(x) == 2 and offset and scale
    maker = x.producer() if nodes.sole_reader(x) is node else None
    if maker is not None and nodes.op(maker) == "Add":  # The layer's bias.
        maker = nodes.operand(maker).producer()
    if not is_plain or {"MatMul", "Gemm"}.isdisjoint((nodes.op(reader), nodes.op(maker))):
        return None
    centred = make("Sub", x, constant(offset, ir.DataType.FLOAT))
    return Patch({node.outputs[0]: make("Mul", centred, constant(scale, ir.DataType.FLOAT))})
