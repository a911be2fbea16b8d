"""Bring the opset, the IR version and the spelling of ops within what the target reads."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from normfold.analysis.calls import call_of
from normfold.errors import InputError
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.opset import downgrade
from normfold.graph.opset.all_axes import for_all_axes, names_axes
from normfold.graph.patch import Patch, copy_of, outputs_of
from normfold.passes.jobs import Context, Job, Proposal
from normfold.targets.rules import Rule


def fit_limits(context: Context) -> Iterator[Job]:
    facts, target = context.facts, context.target
    for precision, advice in target.advice.items():
        if precision in ("", context.recipe.precision):
            context.findings.note(advice)
    last_legal = (rule.since - 1 for _, rule in _violations(context) if rule.since)
    highest = min(facts.opset, target.max_opset or facts.opset, *last_legal)
    if highest < facts.opset:
        yield from _lower(context, highest)
    for node in dict(_violations(context)):
        yield Job(partial(_respell, node, facts))
    if facts.model.ir_version > (target.max_ir_version or facts.model.ir_version):
        yield Job(partial(Proposal, [], ir_version=target.max_ir_version))


def _violations(context: Context) -> Iterator[tuple[ir.Node, Rule]]:
    ruled = {rule.op_type for rule in context.target.rules}
    for node in context.nodes():
        if node.op_type in ruled:
            for rule in context.target.broken_rules(call_of(node, context.facts)):
                yield node, rule


def _lower(context: Context, version: int) -> Iterator[Job]:
    def plan() -> Proposal:
        return Proposal(downgrade.plan(context.facts, version), opset=version, is_required=True)

    lead = (
        f"the model is beyond {context.target.name}: "
        f"it has opset {context.facts.opset} and must have {version}"
    )
    if context.recipe.opset == "keep":
        raise InputError(f"{lead}; drop --opset keep, or name another --target")
    yield (job := Job(plan))
    if job.refusal is not None:
        raise InputError(
            f"{lead}, but {job.refusal.because}; "
            f"export it at opset {version}, or name another --target"
        )


def _respell(node: ir.Node, facts: Facts) -> Proposal | None:
    """The same op as older runtimes know it, if there is such a spelling."""
    if names_axes(node):
        step = for_all_axes(node, facts)
    elif node.op_type == "GridSample" and nodes.attribute(node, "mode") == "linear":
        step = copy_of(node, mode=None)  # It is the default.
    else:
        return None
    return Proposal([Patch(outputs_of(step))], is_required=True)
