"""Write in primitives each fused norm that the target lacks.

The fuse pass then finds it like any other, and gives it the best form that the target has.
"""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.expand import expanded
from normfold.graph.facts import dims
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Patch
from normfold.ops import table
from normfold.passes.jobs import Context, Job, Proposal
from normfold.targets.target import FIRST_OPSET, Target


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
    if kind == "LayerNormalization":
        lacks_bias = target.needs_layer_norm_bias and nodes.optional_operand(node, 2) is None
        gives_statistics = any(value.name for value in node.outputs[1:])
        is_onnxruntimes = facts.opset < FIRST_OPSET[kind]  # It had the op before the standard.
        if (
            lacks_bias
            or (gives_statistics and not target.gives_layer_norm_statistics)
            or (is_onnxruntimes and not target.takes_onnxruntime_ops)
            or (not target.broadcasts_layer_norm_scale and _broadcasts(node, facts))
        ):
            return True
    return kind in target.missing_ops or not target.allows(FIRST_OPSET[kind])


def _broadcasts(layer_norm: ir.Node, facts: Facts) -> bool:
    """Whether its scale or bias is known to have more or fewer elements than one of its sets."""
    shape, *others = map(facts.shape, nodes.operands(layer_norm))
    if shape is None:
        return False
    count = dims.product(shape[nodes.attribute(layer_norm, "axis", -1) :])
    sizes = (dims.product(own) for own in others if own is not None)
    return isinstance(count, int) and any(size != count for size in sizes)
