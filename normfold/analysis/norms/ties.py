"""A norm gives exactly zero where an element equals the mean. A fused kernel need not."""

import onnx_ir as ir

from normfold.analysis.norms.find import Norm
from normfold.graph import nodes
from normfold.graph.facts.exactness import Exactness
from normfold.graph.facts.facts import Facts

_STEPS_AT_ZERO = nodes.COMPARISONS | {"Sign", "Floor", "Ceil", "NonZero"}
_KEEPS_ZERO = nodes.LAYOUT_OPS | nodes.CASTS | {"Mul", "Div", "Neg", "Abs", "Relu", "Tanh"}


def decide_a_step(norm: Norm, facts: Facts, exactness: Exactness) -> bool:
    """Whether exact values, such as counts, can tie with their mean in front of a step at zero."""
    pending, seen = [norm.heads[0].value], set()
    while pending and norm.centred:
        for reader in nodes.readers(pending.pop()):
            if _steps_at_zero(reader, facts):
                return exactness.may_be_exact(norm.views[-1].value)
            if nodes.op(reader) in _KEEPS_ZERO and reader not in seen:
                seen.add(reader)
                pending.append(reader.outputs[0])
    return False


def _steps_at_zero(node: ir.Node, facts: Facts) -> bool:
    if nodes.op(node) in nodes.CASTS:
        return facts.dtype(node.outputs[0]) == ir.DataType.BOOL
    return nodes.op(node) in _STEPS_AT_ZERO and not any(map(facts.scalar, node.inputs))
