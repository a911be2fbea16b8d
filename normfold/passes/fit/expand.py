"""Write in primitives each fused norm that the target lacks.

The fuse pass then finds it like any other, and gives it the best form that the target has.
"""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from normfold.analysis.calls import call_of
from normfold.analysis.load_time_fusions import torch_group_norm
from normfold.graph import nodes
from normfold.graph.expand import expanded
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Patch
from normfold.ops import table
from normfold.passes.jobs import Context, Job, Proposal
from normfold.targets.target import FIRST_OPSET, Fusion, Target


def expand_norms(context: Context) -> Iterator[Job]:
    def plan(node: ir.Node) -> Proposal:
        patch = Patch(expanded(node, context.facts))
        return Proposal([patch], "respelled", "primitives", is_required=True)

    wanted = partial(_is_beyond, facts=context.facts, target=context.target)
    for node in context.walk("Expanding", wanted):
        site = context.findings.native(node)
        site.outcome = "left"
        yield Job(partial(plan, node), [site])


def _is_beyond(node: ir.Node, facts: Facts, target: Target) -> bool:
    kind = nodes.op(node)
    if nodes.onnxruntime_norm(node):
        return not target.takes_onnxruntime_ops and table.of(node).expansion is not None
    if kind not in nodes.FUSED_NORMS or not facts.is_activation(node.outputs[0]):
        return False
    if Fusion.TORCH_GROUP_NORM in target.fusions and torch_group_norm(node, facts):
        return False
    # onnxruntime had a LayerNormalization before the standard.
    is_onnxruntimes = kind == "LayerNormalization" and facts.opset < FIRST_OPSET[kind]
    if is_onnxruntimes and not target.takes_onnxruntime_ops:
        return True
    return not (target.runs_well(call_of(node, facts)) and target.allows(FIRST_OPSET[kind]))
