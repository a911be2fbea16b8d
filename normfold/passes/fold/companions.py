"""The chains behind the other parts of a tensor, which fold in the same rewrite."""

from dataclasses import dataclass

import onnx_ir as ir

from normfold.analysis.affine import chains, crossings
from normfold.analysis.affine.chains import Chain, ChannelAffine
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.remarks import Refusal

_REACH = 4  # Ops between a part and its chain: a Reshape, a Transpose, a pool and one to spare.


@dataclass(frozen=True)
class Companion:
    """A chain, the nodes `between` a part and it, and its `affine` as one of that part."""

    chain: Chain
    between: list[ir.Node]
    affine: ChannelAffine


def behind(part: ir.Value, facts: Facts, barriers: set[ir.Node]) -> Companion | None:
    value, between = part, list[ir.Node]()
    while (chain := chains.chain_after(value, facts, barriers)) is None:
        node = nodes.sole_reader(value)
        if node is None or node in barriers or node.inputs[0] is not value:
            return None
        if len(between) == _REACH:
            return None
        between.append(node)
        value = node.outputs[0]
    affine, left = chain.affine, len(between)
    while left > 0:
        try:
            run, affine = crossings.cross(between[left - 1], affine, facts, forward=False)
        except Refusal:
            return None
        left -= len(run)
    return Companion(chain, between, affine) if left == 0 else None
