"""The stage that finds decomposed norms and writes each as one op."""

from dataclasses import dataclass

import onnx_ir as ir

from normfold.analysis import layout as layouts
from normfold.analysis.norms import LookAlike, Norm, find_norms
from normfold.graph import nodes
from normfold.pipeline.driver import Driver, leave, settle
from normfold.pipeline.opsets import OpsetChooser
from normfold.progress import track
from normfold.records import Site
from normfold.remarks import Reason, Refusal
from normfold.rules import catalog, constant_norms, cost, transposes
from normfold.rules.fuse import ANY_OPSET, Fuser, Plan
from normfold.target import Target


@dataclass
class _Job:
    fuser: Fuser
    site: Site
    plan: Plan


def evaluate_constant_norms(driver: Driver) -> None:
    for node in driver.nodes():
        if node.graph is None or not constant_norms.is_site(node, driver.facts):
            continue
        site = driver.site("Norm of a constant", node.outputs[0])
        try:
            driver.require_rule(catalog.CONSTANTS)
            driver.apply(constant_norms.evaluate(node, driver.facts))
            settle(site, "evaluated")
        except Refusal as refusal:
            leave(site, refusal)


def fuse_norms(driver: Driver, wish: str | int) -> None:
    driver.progress("Recognising norms", 0, 1)
    natives = [node for node in driver.nodes() if nodes.op(node) in nodes.FUSED_NORMS]
    found = list(find_norms(driver.facts))
    jobs = [job for item in found if (job := _prepare(driver, item))]
    anchors = {item.anchor for item in found if isinstance(item, Norm)}
    for node in natives:
        if node not in anchors:
            _record_native(driver, node)
    chooser = OpsetChooser(driver, wish)
    chooser.choose({job.plan.opset for job in jobs}, {job.plan.form.op_type for job in jobs})
    added: set[ir.Node] = set()
    for job in track(jobs, "Fusing", driver.progress):
        try:
            added.update(_fuse(driver, job, chooser))
        except Refusal as refusal:
            leave(job.site, refusal)
    if catalog.TRANSPOSES not in driver.skip:
        _cancel_transposes(driver, {node for node in added if node.op_type == "Transpose"})


def _prepare(driver: Driver, norm: Norm | LookAlike) -> _Job | None:
    if isinstance(norm, LookAlike):
        leave(driver.site("Look-alike", norm.anchor.outputs[0]), norm.refusal)
        return None
    if norm.anchor.op_type == "BatchNormalization":
        return None  # One op already; the fold stage says why it stays.
    site = driver.site("", norm.heads[-1].value)
    _describe(site, norm, None)
    try:
        fuser = Fuser(norm, driver.facts, driver.target, driver.exactness)
        plan = fuser.best(ANY_OPSET)
        assert plan is not None
        _describe(site, norm, plan)
        if norm.anchor.op_type in nodes.FUSED_NORMS and plan.saving < cost.NOTICEABLE:
            _keep(site, norm, driver.target)
            return None
        driver.require_rule(catalog.FUSE)
    except Refusal as refusal:
        leave(site, refusal)
        return None
    return _Job(fuser, site, plan)


def _keep(site: Site, norm: Norm, target: Target) -> None:
    refusal = None
    if site.kind == "GroupNorm" and target is Target.ONNXRUNTIME:
        refusal = Refusal(
            Reason.NO_FASTER_FORM,
            "onnxruntime has no GroupNormalization kernel, and this spelling is its fastest",
            "--target generic writes GroupNormalization",
        )
    settle(site, "left" if refusal else "native", norm.anchor.op_type, refusal)


def _fuse(driver: Driver, job: _Job, chooser: OpsetChooser) -> list[ir.Node]:
    facts, wanted, norm = driver.facts, job.plan, job.fuser.norm
    used = (facts.current(value) for value in (*wanted.patch.inputs(), wanted.patch.anchor))
    is_current = all(map(nodes.is_alive, used)) and wanted.form.op_type != "InstanceNormalization"
    plan = wanted if is_current and wanted.opset <= facts.opset else job.fuser.best(facts.opset)
    is_native = norm.anchor.op_type in nodes.FUSED_NORMS
    refusal = (
        chooser.why_not(wanted.form.op_type, wanted.opset) if wanted.opset > facts.opset else None
    )
    # Another op may stand in for a GroupNorm, but a LayerNorm is better left for the runtime.
    if refusal is not None and (plan is None or job.site.kind != "GroupNorm"):
        is_wanted = driver.target is Target.ONNXRUNTIME and not is_native
        if patch := job.fuser.textbook() if is_wanted else None:
            added = driver.apply(patch)
            settle(job.site, "respelled", "what onnxruntime fuses at load", refusal)
            return added
        raise refusal
    if plan is None or (is_native and plan.saving < cost.NOTICEABLE):
        raise refusal or Refusal(Reason.NO_FASTER_FORM, "no other form would be faster")
    job.site.place = facts.current(plan.patch.anchor).name or ""
    added = driver.apply(plan.patch)
    settle(job.site, "fused", plan.form.op_type, refusal)
    return added


def _cancel_transposes(driver: Driver, fresh: set[ir.Node]) -> None:
    for node in driver.nodes() if fresh else ():
        if node.graph is not None and (patch := transposes.cancel(node, fresh, driver.facts)):
            try:
                driver.apply(patch)
            except Refusal as refusal:
                driver.notes.append(f"The Transpose at '{patch.anchor.name}' stays: {refusal}.")


def _describe(site: Site, norm: Norm, plan: Plan | None) -> None:
    site.kind, layout = _kind(norm, plan)
    first = 0 if norm.rank_is_known else -len(layout)
    site.axes = [first + i for i, axis in enumerate(layout) if norm.reduced.intersection(axis)]
    mixed = next(filter(norm.is_mixed, layout), ())
    groups = layouts.size(factor for factor in mixed if factor not in norm.reduced)
    site.groups = groups if site.kind == "GroupNorm" and isinstance(groups, int) else None
    site.mode = "train" if site.kind == "BatchNorm" else "eval"
    site.epsilon, site.overflow_risk = norm.epsilon, norm.squares_in_float16


def _kind(norm: Norm, plan: Plan | None) -> tuple[str, layouts.Layout]:
    """What its author would call the norm, and the layout in which that name makes sense."""
    nearest, varying = norm.views[-1].layout, norm.affine_factors()
    if not norm.centred:
        return "RMSNorm", nearest
    if norm.batch_channel_axis(nearest) is not None:
        return "BatchNorm", nearest
    seen = [view.layout for view in norm.views] + [head.layout for head in norm.heads]
    for layout in seen:
        channels = [axis for axis in layout[1:] if norm.is_mixed(axis)]
        if channels and (not varying or varying.issuperset(channels[0])):
            return "GroupNorm", layout
    for layout in seen if varying & norm.reduced and not varying >= norm.reduced else ():
        if sum(map(norm.is_reduced, layout)) > 1:
            return "GroupNorm", layout  # With one group.
    several = sum(map(norm.is_reduced, nearest)) > 1
    is_per_instance = bool(varying) and varying.isdisjoint(norm.reduced) and several
    as_instance = plan is not None and plan.form.op_type == "InstanceNormalization"
    return "InstanceNorm" if is_per_instance or as_instance else "LayerNorm", nearest


def _record_native(driver: Driver, node: ir.Node) -> None:
    site = driver.site(node.op_type.removesuffix("alization"), node.outputs[0])
    rank = driver.facts.rank(node.outputs[0])
    first = {"InstanceNormalization": 2, "GroupNormalization": 1}.get(node.op_type)
    if rank:
        site.axes = list(range(rank))[first or nodes.attribute(node, "axis", -1) :]
    site.epsilon, site.groups = nodes.epsilon(node), nodes.attribute(node, "num_groups")
    site.overflow_risk = nodes.attribute(node, "stash_type") == ir.DataType.FLOAT16
    settle(site, "native", node.op_type)
