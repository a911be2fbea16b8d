"""Evaluate norms of constants, such as weight normalization and spectral normalization."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from normfold.analysis.norms import anchors
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Constant, Patch
from normfold.passes import weights
from normfold.passes.jobs import Context, Job, Proposal

_NORM_OPS = nodes.FUSED_NORMS | {"BatchNormalization", "LpNormalization"}
_CHEAP = nodes.ARITHMETIC | nodes.LAYOUT_OPS | nodes.CASTS | {"Reciprocal", "Clip", "Max", "Expand"}
_REACH = 6  # Ops between a reduction and its root, in any spelling of a norm.


def evaluate_constant_norms(context: Context) -> Iterator[Job]:
    def plan(node: ir.Node) -> Proposal:
        return Proposal([evaluate(node, context.facts)], "evaluated")

    for node in context.walk("Evaluating", partial(is_constant_norm, facts=context.facts)):
        site = context.findings.site("Norm of a constant", node.outputs[0])
        yield Job(partial(plan, node), [site])


def is_constant_norm(node: ir.Node, facts: Facts) -> bool:
    if not node.outputs or not facts.is_constant(node.outputs[0]):
        return False
    if nodes.op(node) in _NORM_OPS or _is_spectral(node, facts):
        return True
    is_root = anchors.is_root_op(node, facts)
    return is_root and any(item.op_type in nodes.REDUCTIONS for item in _behind(node.outputs[0]))


def _is_spectral(node: ir.Node, facts: Facts) -> bool:
    """W / (u·Wv): a weight over one number that is a product with that weight."""
    if nodes.op(node) != "Div" or set(facts.shape(nodes.operand(node, 1)) or ()) - {1}:
        return False
    weight, divisor = nodes.operands(node)
    products = (item for item in _behind(divisor) if item.op_type in ("MatMul", "Gemm"))
    read = (nodes.origin(v, nodes.LAYOUT_OPS) for item in products for v in nodes.operands(item))
    return nodes.origin(weight, nodes.LAYOUT_OPS) in read


def _behind(value: ir.Value) -> Iterator[ir.Node]:
    """The nodes within reach that the value is computed by."""
    layer = set() if (node := value.producer()) is None else {node}
    for _ in range(_REACH):
        yield from layer
        layer = {source for item in layer for source in item.predecessors()}


def evaluate(node: ir.Node, facts: Facts) -> Patch:
    """Replace the norm, with the scale and shift that follow it, by its result."""
    value = node.outputs[0]
    is_whole = nodes.op(node) in _NORM_OPS | {"Div"}
    while (reader := nodes.sole_reader(value)) is not None and nodes.op(reader) in _CHEAP:
        if not facts.is_constant(reader.outputs[0]) or (is_whole and reader.op_type == "Expand"):
            break
        is_broadcast = facts.shape(value) != facts.shape(reader.outputs[0])
        is_whole |= reader.op_type in ("Div", "Mul") and is_broadcast
        value = reader.outputs[0]
    tensor = ir.Tensor(facts.array(value).copy(order="C"))
    weights.require_cheap_copy(value, tensor.nbytes, facts, own_readers=False)
    return Patch({value: Constant(tensor)})
