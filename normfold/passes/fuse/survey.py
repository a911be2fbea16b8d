"""List a model's norms and plan each, before the opset is chosen that the plans need."""

from dataclasses import dataclass
from functools import cached_property, partial

from normfold.analysis import calls, load_time_fusions
from normfold.analysis import layout as layouts
from normfold.analysis.norms import kind, ties
from normfold.analysis.norms.find import LookAlike, Norm, find_norms
from normfold.graph import nodes
from normfold.passes import cost
from normfold.passes.findings import leave, settle
from normfold.passes.fuse import channels_last, offsets
from normfold.passes.fuse.plan import ANY_OPSET, Plan, Planner
from normfold.passes.jobs import Context
from normfold.records import Site
from normfold.remarks import Reason, Refusal
from normfold.targets.costs import Pattern
from normfold.targets.rules import GROUP_NORM, Call, Sizes
from normfold.targets.target import FIRST_OPSET, Fusion

_ANY_GROUP_NORM = Call(GROUP_NORM, FIRST_OPSET[GROUP_NORM])


@dataclass(eq=False)
class Planned:
    """A norm with the plan that is best if any opset may be used."""

    planner: Planner
    site: Site
    plan: Plan


class Survey:
    """The norms that are worth rewriting. All others are recorded with their reasons."""

    def __init__(self, context: Context) -> None:
        self._context, self._findings = context, context.findings
        self.norms: list[Planned] = []
        self.obstacles: dict[int, Refusal] = {}  # Why the model could not have each opset.
        context.runtime.settings.progress("Recognising norms", 0, 1)
        found = list(find_norms(context.facts))
        for item in found:
            if isinstance(item, LookAlike):
                site = self._findings.site("Look-alike", item.anchor.outputs[0])
                site.overflow_risk = site.dtype == "float16"
                leave(site, item.refusal)
            elif item.anchor.op_type != "BatchNormalization":
                self._add(item)
            elif _is_over_other_axes(item):  # The fold pass says why the others stay.
                self._findings.forget(item.anchor.outputs[0])
                self._add(item)
        anchors = {item.anchor for item in found if isinstance(item, Norm)}
        for node in context.nodes():
            is_norm = nodes.op(node) in nodes.FUSED_NORMS or nodes.onnxruntime_norm(node)
            if is_norm and node not in anchors and not self._findings.has_site(node.outputs[0]):
                self._findings.native(node)
        self._centre_for_unstable_ops()

    def _centre_for_unstable_ops(self) -> None:
        unstable = self._context.target.unstable_ops
        risky = [item for item in self.norms if item.plan.form.op_type in unstable]
        bounded = offsets.are_bounded(
            [offsets.of_norm(item.planner.norm) for item in risky], self._context
        )
        for item in (item for item, is_bounded in zip(risky, bounded) if not is_bounded):
            item.planner.emitter.may_be_far_from_zero = True
            item.plan = item.planner.best(ANY_OPSET) or item.plan
            if item.planner.norm.is_one_op and item.plan.saving < cost.NOTICEABLE:
                settle(item.site, "native", item.planner.norm.anchor.op_type)
                self.norms.remove(item)

    def _require_no_ties(self, norm: Norm) -> None:
        if ties.decide_a_step(norm, self._context.facts, self._context.exactness):
            because = "a value that equals the mean could land on the other side of the step behind"
            raise Refusal(Reason.EXACT_VALUES, because)

    def _require_cheap_layout(self, norm: Norm, plan: Plan) -> None:
        target, patch = self._context.target, plan.patch
        dtype = "float16" if norm.squares_in_float16 else "float"
        price = partial(target.cost, dtype=dtype, shape=self._sets(norm))
        removed = cost.removed_by(patch, self._context.facts)
        before, after = (
            [item.op_type for item in side].count("Transpose") for side in (removed, patch.steps())
        )
        fused = price(Pattern.TRANSPOSED_NORM) if after > before else 0
        if channels_last.split_layout(norm):
            fused = max(fused, price(Pattern.CHANNELS_LAST_GROUP_NORM))
        if fused > price(Pattern.NORM_IN_PRIMITIVES):
            because = f"{target.any_name} runs it fastest in the layout that it has"
            raise Refusal(Reason.NO_FASTER_FORM, because, "--target generic fuses it")

    def _sets(self, norm: Norm) -> Sizes:
        """How many sets it has, and how many elements each."""
        count = layouts.size(set(layouts.flat(norm.views[0].layout)) - norm.reduced)
        if not isinstance(count, int) and not self._works_on_images:
            count = 1
        return calls.sizes((count, layouts.size(norm.reduced)))

    @cached_property
    def _works_on_images(self) -> bool:
        """Only then is there reason to take open sizes for large ones."""
        return any(nodes.op(node) in ("Conv", "ConvTranspose") for node in self._context.nodes())

    def _add(self, norm: Norm) -> None:
        site, planner = self._findings.site("", norm.heads[-1].value), Planner(norm, self._context)
        try:
            if not norm.is_one_op:
                self._require_no_ties(norm)
            plan = planner.best(ANY_OPSET)
            assert plan is not None
            if not norm.is_one_op:
                self._require_cheap_layout(norm, plan)
        except Refusal as refusal:
            kind.describe(site, norm)
            leave(site, refusal)
            return
        kind.describe(site, norm, plan.form.op_type)
        target, facts = self._context.target, self._context.facts
        is_known_to_target = Fusion.TORCH_GROUP_NORM in target.fusions and (
            load_time_fusions.torch_group_norm(norm.anchor, facts)
        )
        gains = plan.saving >= cost.NOTICEABLE and not is_known_to_target
        if not norm.is_one_op or gains:
            self.norms.append(Planned(planner, site, plan))
        elif site.kind == "GroupNorm" and not target.runs_well(_ANY_GROUP_NORM):
            because = f"{target.name} runs it best as an InstanceNormalization"
            remedy = "--target generic writes GroupNormalization"
            why = Refusal(Reason.NO_FASTER_FORM, because, remedy)
            settle(site, "left", norm.anchor.op_type, why)
        else:
            settle(site, "native", norm.anchor.op_type)


def _is_over_other_axes(norm: Norm) -> bool:
    """Whether a BatchNormalization works on a view that makes it a norm within each sample."""
    layout = norm.views[0].layout
    is_view = nodes.op(nodes.operand(norm.anchor).producer()) in nodes.RESHAPES
    return is_view and not norm.is_reduced(layout[0])
