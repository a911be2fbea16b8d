"""List a model's norms and plan each, before the opset is chosen that the plans need."""

from dataclasses import dataclass

import onnx_ir as ir

from normfold.analysis.norms import kind
from normfold.analysis.norms.find import LookAlike, Norm, find_norms
from normfold.graph import nodes
from normfold.passes import cost
from normfold.passes.findings import leave, settle
from normfold.passes.fuse.plan import ANY_OPSET, Plan, Planner
from normfold.passes.jobs import Context
from normfold.records import Site
from normfold.remarks import Reason, Refusal


@dataclass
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
                leave(self._findings.site("Look-alike", item.anchor.outputs[0]), item.refusal)
            elif item.anchor.op_type != "BatchNormalization":  # The fold pass says why those stay.
                self._add(item)
        anchors = {item.anchor for item in found if isinstance(item, Norm)}
        for node in context.nodes():
            if nodes.op(node) in nodes.FUSED_NORMS and node not in anchors:
                self._record_native(node)

    def _add(self, norm: Norm) -> None:
        site, planner = self._findings.site("", norm.heads[-1].value), Planner(norm, self._context)
        try:
            plan = planner.best(ANY_OPSET)
        except Refusal as refusal:
            kind.describe(site, norm)
            leave(site, refusal)
            return
        assert plan is not None
        kind.describe(site, norm, plan.form.op_type)
        if norm.anchor.op_type not in nodes.FUSED_NORMS or plan.saving >= cost.NOTICEABLE:
            self.norms.append(Planned(planner, site, plan))
        elif site.kind == "GroupNorm" and "GroupNormalization" in self._context.target.missing_ops:
            because = (
                f"{self._context.target.name} has no GroupNormalization kernel, "
                "and this spelling is its fastest"
            )
            why = Refusal(
                Reason.NO_FASTER_FORM, because, "--target generic writes GroupNormalization"
            )
            settle(site, "left", norm.anchor.op_type, why)
        else:
            settle(site, "native", norm.anchor.op_type)

    def _record_native(self, node: ir.Node) -> None:
        site = self._findings.site(node.op_type.removesuffix("alization"), node.outputs[0])
        first = {"InstanceNormalization": 2, "GroupNormalization": 1}.get(node.op_type)
        if rank := self._context.facts.rank(node.outputs[0]):
            site.axes = list(range(rank))[first or nodes.attribute(node, "axis", -1) :]
        site.epsilon, site.groups = nodes.epsilon(node), nodes.attribute(node, "num_groups")
        site.overflow_risk = nodes.attribute(node, "stash_type") == ir.DataType.FLOAT16
        settle(site, "native", node.op_type)
