"""Choose the opset: the lowest that the fusions need, and only if nothing is lost by it."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from functools import partial

from normfold.analysis.calls import call_of
from normfold.errors import InputError, RunError
from normfold.graph import nodes
from normfold.graph.opset import upgrade
from normfold.passes import cost
from normfold.passes.fold.hard_swish import HARD_SWISH_OPSET, has_hard_swish
from normfold.passes.fuse.plan import Plan
from normfold.passes.fuse.survey import Survey
from normfold.passes.jobs import Context, Job, Proposal
from normfold.remarks import Reason, Refusal
from normfold.targets import catalog
from normfold.targets.rules import Rule
from normfold.targets.target import OLDEST_RUNNABLE_OPSET, Fusion

_LAST_OLD_SOFTMAX = 12  # The opset after which Softmax works on one axis only.


def make_runnable(context: Context) -> Iterator[Job]:
    """Lift a model from an opset that onnxruntime has dropped."""
    if 0 < (old := context.facts.opset) < OLDEST_RUNNABLE_OPSET:
        yield (job := Job(partial(_move, context, OLDEST_RUNNABLE_OPSET)))
        if job.refusal is not None:
            raise InputError(
                f"{context.model.label} has opset {old}, which onnxruntime does not run, and "
                f"{job.refusal.because}; export it again at a newer opset"
            )


def choose_opset(context: Context) -> Iterator[Job]:
    """Move to the opset that was asked for, or to the highest safe one that some fusion wants."""
    survey = context.shared(Survey)
    plans = [] if "fuse" in context.recipe.skip else [item.plan for item in survey.norms]
    if isinstance(wish := context.recipe.opset, int):
        yield from _force(context, wish, _op_types_after(context, plans))
        return
    wanted = {plan.opset for plan in plans}
    if context.facts.opset < HARD_SWISH_OPSET and has_hard_swish(context):
        wanted.add(HARD_SWISH_OPSET)
    for version in sorted((v for v in wanted if v > context.facts.opset), reverse=True):
        yield (job := Job(partial(move_if_safe, context, version, plans)))
        if job.refusal is None:
            return
        survey.obstacles[version] = job.refusal


def _op_types_after(context: Context, plans: Sequence[Plan]) -> set[str]:
    """The ops that the model has once the plans are carried out."""
    gone = {node for plan in plans for node in cost.removed_by(plan.patch, context.facts)}
    added = {step.op_type for plan in plans for step in plan.patch.steps()}
    return added | {nodes.op(node) for node in context.nodes() if node not in gone}


def _force(context: Context, version: int, op_types: Set[str]) -> Iterator[Job]:
    if version < context.facts.opset:
        raise InputError(
            f"the model has opset {context.facts.opset}, and normfold does not lower opsets; "
            "use --opset keep"
        )
    if version == context.facts.opset:
        return
    context.runtime.require_opset(version)
    if loss := _loss(context, version, op_types):
        context.findings.note(f"Opset {version} was asked for, but {loss}.")
    yield (job := Job(partial(_move, context, version)))
    if job.refusal is not None:
        because = job.refusal.because
        raise InputError(f"the model cannot have opset {version}: {because}; use --opset auto")


def _move(context: Context, version: int) -> Proposal:
    return Proposal(upgrade.plan(context.facts, version), opset=version, is_required=True)


def move_if_safe(context: Context, version: int, plans: Sequence[Plan] = ()) -> Proposal:
    if context.recipe.opset == "keep":
        raise Refusal(Reason.OPSET_TOO_LOW, "--opset keep was given", "use --opset auto")
    if not context.target.allows(version):
        because = f"{context.target.name} loads none above {context.target.max_opset}"
        raise Refusal(Reason.OPSET_TOO_LOW, because)
    if loss := _loss(context, version, _op_types_after(context, plans)):
        raise Refusal(Reason.OPSET_TOO_LOW, loss, f"--opset {version} raises it anyway")
    return _move(context, version)


def _loss(context: Context, version: int, op_types: Set[str]) -> str | None:
    """What the model would lose in that opset, on its target or where it is checked."""
    old, runtime = context.facts.opset, context.runtime
    checker = catalog.for_checks(runtime.settings.providers, runtime.installed("onnxruntime"))
    for target in (context.target, checker):
        if not target.allows(version):
            return f"the {target.name} that runs the checks loads none above {target.max_opset}"
        if lost := target.kernels_lost(op_types, old, version):
            ops = ", ".join(kernel.op_type for kernel in lost if kernel.kind == lost[0].kind)
            return f"{target.any_name} has no {lost[0].kind} kernel for {ops} there"
        for rule in (*target.risks, *target.rules):
            if old < rule.since <= version and _would_break(rule, context):
                return f"{target.any_name} {rule.because}"
    may_lose = Fusion.OLD_ATTENTION in context.target.fusions and old <= _LAST_OLD_SOFTMAX < version
    if may_lose and context.shared(_gets_attention_fusion):
        return f"onnxruntime fuses this model's attention only up to opset {_LAST_OLD_SOFTMAX}"
    return None


def _would_break(rule: Rule, context: Context) -> bool:
    """Whether some node would, in the opset from which the rule holds."""
    calls = (call_of(n, context.facts) for n in context.nodes() if n.op_type == rule.op_type)
    return any(rule.forbids(replace(call, opset=rule.since)) for call in calls)


def _gets_attention_fusion(context: Context) -> bool:
    present = context.nodes()
    masked = (
        nodes.op(nodes.operand(node).producer()) in ("Add", "Where")
        for node in present
        if nodes.op(node) == "Softmax" and context.facts.rank(node.outputs[0]) in (4, None)
    )
    if not any(masked) or any(node.op_type == "Attention" for node in present):
        return False
    try:
        return "Attention" in context.runtime.ops_after_loading(context.model.snapshot())
    except RunError as error:
        context.findings.note(
            f"The model's attention may be fused only up to opset 12, but that could not be tried: "
            f"{error}. Compare its speed with that under --opset keep."
        )
        return False
