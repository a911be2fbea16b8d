"""Store the parameters near a norm that onnxruntime cannot see to be constants.

A constant that takes its type from an activation keeps its layer out of the blocked layout, and
so forfeits what folding the norm beside it has won.
"""

from collections.abc import Iterable, Iterator
from functools import partial

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Constant, Operand, Patch
from normfold.passes.jobs import Context, Job, alone
from normfold.targets.costs import Pattern

NORMS = nodes.FUSED_NORMS | {"BatchNormalization"}
_LAYERS = NORMS | {"Conv", "ConvTranspose", "Clip"}
_REACH = 3  # The dynamo exporter writes Expand(CastLike(Constant)).


def store_hidden_constants(context: Context) -> Iterator[Job]:
    if not context.target.cost(Pattern.HIDDEN_PARAMETER):
        return
    norms = (n for n in context.nodes() if n in context.added["fold"] or nodes.op(n) in NORMS)
    for node in context.walk("Storing constants", layers_near(norms).__contains__):
        yield Job(partial(alone, store(node, context.facts)))


def layers_near(norms: Iterable[ir.Node]) -> set[ir.Node]:
    """Those that are, or read, one of these nodes, perhaps through an activation function."""
    found = set(norms)
    for _ in range(2):
        found |= {reader for node in found for reader in nodes.readers(node.outputs[0])}
    return {node for node in found if nodes.op(node) in _LAYERS}


def store(layer: ir.Node, facts: Facts) -> Patch | None:
    results: dict[ir.Value, Operand] = {
        value: Constant(ir.Tensor(array.copy(order="C")))
        for value in nodes.operands(layer)[1:]
        if facts.is_constant(value) and _is_hidden(value, facts, _REACH)
        if (array := facts.small(value)) is not None
    }
    return Patch(results) if results else None


def _is_hidden(value: ir.Value, facts: Facts, reach: int) -> bool:
    if (node := value.producer()) is None or not reach:
        return False
    if node.op_type == "CastLike" and not facts.is_constant(node.inputs[1]):
        return True
    return any(_is_hidden(item, facts, reach - 1) for item in nodes.data_operands(node))
