"""Remove Dropout, and the random masks that stand for it."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Operand, Patch, make
from normfold.io import protos
from normfold.passes.eval_mode import random_masks
from normfold.passes.jobs import Context, Job, Proposal
from normfold.records import Site
from normfold.remarks import Reason, Refusal


def remove_dropouts(context: Context) -> Iterator[Job]:
    kinds, facts = {"Dropout", *random_masks.SOURCES}, context.facts
    for node in context.walk("Switching to eval mode", lambda node: nodes.op(node) in kinds):
        if node.op_type == "Dropout" and any(map(nodes.is_used, node.outputs)):
            site = context.findings.site("Dropout", node.outputs[0])
            yield Job(partial(_plan_dropout, node, site, facts), [site])
        elif node.op_type != "Dropout":
            for plan in random_masks.plans(node, facts):
                site = context.findings.site("Random mask", node.outputs[0])
                site.mode = "train"
                yield Job(partial(_plan_mask, plan, site), [site])
    left = Counter(nodes.op(node) for node in context.nodes())
    if random := sorted(left.keys() & protos.RANDOM_OPS - {"Dropout"}):
        listed = ", ".join(f"{left[kind]} {kind}" for kind in random)
        context.findings.note(f"The model stays random: it has {listed}.")


def _plan_mask(plan: random_masks.Plan, site: Site) -> Proposal:
    return Proposal([plan()], "removed", mode_change=site.kind)


def _plan_dropout(node: ir.Node, site: Site, facts: Facts) -> Proposal:
    site.mode = "input"  # It stays so if `is_active` refuses.
    site.mode = "train" if is_active(node, facts) else "eval"
    changed = site.kind if site.mode == "train" else ""
    return Proposal([remove_dropout(node, facts)], "removed", mode_change=changed)


def is_active(dropout: ir.Node, facts: Facts) -> bool:
    mode = nodes.optional_operand(dropout, 2)
    if mode is not None and (mode.is_graph_input() or facts.scalar(mode) is None):
        raise Refusal(
            Reason.MODE_IS_INPUT,
            f"the caller chooses its mode at run time, through '{mode.name}'",
            "feed False, or export with a fixed mode",
        )
    return bool(facts.scalar(mode))


def remove_dropout(dropout: ir.Node, facts: Facts) -> Patch:
    """In eval mode, Dropout passes its input on and keeps every element."""
    x = nodes.operand(dropout)
    results: dict[ir.Value, Operand] = {dropout.outputs[0]: x}
    for mask in filter(nodes.is_used, dropout.outputs[1:]):
        if facts.opset < 12:  # onnxruntime gives all false there, and other runtimes all true.
            raise Refusal(Reason.OPSET_TOO_LOW, "its mask is read, and has no defined eval value")
        kept = ir.Tensor(np.ones(1, bool))
        results[mask] = make("ConstantOfShape", make("Shape", x), value=kept)
    return Patch(results)
