"""Bring the opset, the IR version and the spelling of ops within what the target reads."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from normfold.errors import InputError
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.opset import downgrade
from normfold.graph.opset.all_axes import for_all_axes, names_axes
from normfold.graph.patch import Patch, copy_of, outputs_of
from normfold.passes.jobs import Context, Job, Proposal

_LAST_OPSET_WITH_OLD_MODES = 19  # Of GridSample.


def fit_limits(context: Context) -> Iterator[Job]:
    facts, target = context.facts, context.target
    samplers = (
        []
        if target.knows_new_grid_sample_modes
        else [n for n in context.nodes() if nodes.op(n) == "GridSample"]
    )
    has_cubic = any(nodes.attribute(node, "mode") == "cubic" for node in samplers)
    highest = min(
        facts.opset,
        target.max_opset or facts.opset,
        _LAST_OPSET_WITH_OLD_MODES if has_cubic else facts.opset,
    )
    if highest < facts.opset:
        yield from _lower(context, highest)
    for node in samplers:
        if node.graph is not None and nodes.attribute(node, "mode") == "linear":
            yield Job(partial(_without_mode, node))
    for node in context.nodes():
        if node.op_type in target.needs_all_axes and names_axes(node):
            yield Job(partial(_with_all_axes, node, facts))
    if facts.model.ir_version > (target.max_ir_version or facts.model.ir_version):
        yield Job(partial(Proposal, [], ir_version=target.max_ir_version))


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


def _without_mode(sampler: ir.Node) -> Proposal:
    """Linear is the default."""
    return Proposal([Patch(outputs_of(copy_of(sampler, mode=None)))], is_required=True)


def _with_all_axes(node: ir.Node, facts: Facts) -> Proposal:
    return Proposal([Patch(outputs_of(for_all_axes(node, facts)))], is_required=True)
