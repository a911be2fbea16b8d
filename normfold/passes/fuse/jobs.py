"""The pass that writes each decomposed norm as one op."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from normfold.analysis import layout as layouts
from normfold.analysis.norms.find import Norm
from normfold.graph import nodes
from normfold.graph.patch import Made, Patch, ints, make
from normfold.passes import cost
from normfold.passes.fuse.plan import Plan
from normfold.passes.fuse.survey import Planned, Survey
from normfold.passes.jobs import Context, Job, Proposal
from normfold.progress import track
from normfold.remarks import Reason, Refusal
from normfold.targets.rules import LAYER_NORM, UNKNOWN, Call
from normfold.targets.target import Fusion


def fuse_norms(context: Context) -> Iterator[Job]:
    for planned in track(context.shared(Survey).norms, "Fusing", context.runtime.settings.progress):
        yield Job(partial(_propose, context, planned), [planned.site])


def _propose(context: Context, planned: Planned) -> Proposal:
    facts, wanted, planner = context.facts, planned.plan, planned.planner
    if "fuse" in context.recipe.skip:  # So the opset was not raised for it either.
        return Proposal([wanted.patch])
    is_native, is_centred = planner.norm.is_one_op, planner.emitter.may_be_far_from_zero
    # The mean that centres such a norm's input is spelled for the opset of its time.
    plan = wanted if _still_holds(context, wanted) and not is_centred else planner.best(facts.opset)
    refusal = _why_not(context, wanted) if wanted.opset > facts.opset else None
    # Another op may stand in for a GroupNorm, but a LayerNorm is better left for the runtime.
    if refusal is not None and (plan is None or planned.site.kind != "GroupNorm"):
        is_fused_at_load = Fusion.TEXTBOOK_NORM in context.target.fusions
        if is_fused_at_load and not is_native and (patch := planner.textbook()):
            return Proposal([patch], "respelled", "what onnxruntime fuses at load", refusal)
        raise refusal
    if plan is None or (is_native and plan.saving < cost.NOTICEABLE):
        raise refusal or Refusal(Reason.NO_FASTER_FORM, "no other form would be faster")
    planned.site.place = facts.current(plan.patch.anchor).name or ""
    # Behind a centring, the op's mean is no longer the input's.
    patch = plan.patch if is_centred else _with_statistics(plan, planner.norm, context)
    return Proposal([patch], "fused", plan.form.op_type, refusal)


def _with_statistics(plan: Plan, norm: Norm, context: Context) -> Patch:
    """A mean or a reciprocal deviation that the model reshapes for itself comes from the op."""
    facts, steps = context.facts, plan.patch.steps()
    fused = next((step for step in steps if step.op_type == LAYER_NORM), None)
    with_statistics = Call(LAYER_NORM, facts.opset, outputs=(UNKNOWN,) * 3)
    if fused is None or not context.target.legal(with_statistics):
        return plan.patch
    dying = set(cost.removed_by(plan.patch, facts))
    rows = tuple(f for f in layouts.flat(plan.form.layout) if f not in norm.reduced)
    results = dict(plan.patch.results)
    for position, columns in norm.statistics.items():
        for column in columns:
            value = facts.current(column.value)
            is_read = any(nodes.op(n) == "Reshape" and n not in dying for n in nodes.readers(value))
            if is_read and column.layout[0] == rows and facts.dtype(value) == ir.DataType.FLOAT:
                fused.outputs = 3
                results[value] = make("Reshape", Made(fused, position), ints([-1, 1]))
    return replace(plan.patch, results=results)


def _still_holds(context: Context, plan: Plan) -> bool:
    """Whether the opset that was chosen suits the plan, and no neighbour's fusion took its ends."""
    facts = context.facts
    used = (facts.current(value) for value in (*plan.patch.inputs(), plan.patch.anchor))
    has_kernel = not context.target.kernels_lost({plan.form.op_type}, 0, facts.opset)
    return plan.opset <= facts.opset and has_kernel and all(map(nodes.is_alive, used))


def _why_not(context: Context, plan: Plan) -> Refusal:
    obstacle = context.shared(Survey).obstacles.get(plan.opset) or Refusal(
        Reason.OPSET_TOO_LOW, f"the opset is {context.facts.opset}", f"use --opset {plan.opset}"
    )
    because = f"{plan.form.op_type} needs opset {plan.opset}, but {obstacle.because}"
    return Refusal(Reason.OPSET_TOO_LOW, because, obstacle.remedy)
