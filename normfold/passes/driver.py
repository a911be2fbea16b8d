"""Runs the passes: checks each proposal, has the editor apply it, and records what became of it."""

from collections.abc import Iterable
from importlib import import_module
from itertools import product

import onnx_ir as ir

from normfold.graph.editable_model import EditableModel
from normfold.graph.opset import upgrade
from normfold.passes.findings import Findings, leave, settle
from normfold.passes.jobs import Context, Job, PassFunction, Proposal
from normfold.passes.recipe import Recipe
from normfold.passes.registry import Pass
from normfold.providers import HOME
from normfold.records import Comparison, Report, Rewrite, Verdict
from normfold.remarks import Reason, Refusal
from normfold.runners.runtime import Runtime
from normfold.verify.rewrites.check import RewriteCheck
from normfold.verify.rewrites.real_values import RealValues


class Driver:
    """The only caller of the editor, and the only part of `passes/` that knows of checks."""

    def __init__(
        self, model: EditableModel, recipe: Recipe, runtime: Runtime, report: Report
    ) -> None:
        self._model, self._recipe, self._report = model, recipe, report
        self._providers = runtime.settings.providers if recipe.check else []
        self.context = Context(model, recipe, runtime, Findings(model.facts, report))
        self._check = RewriteCheck(model, runtime, self.context.exactness, recipe.target)
        self._real = [RealValues(model, runtime, feeds) for feeds in recipe.hard_inputs]

    def moved_to(self, model: EditableModel) -> "Driver":
        """A driver that goes on with a changed copy of the model, and keeps the sites found."""
        moved = Driver(model, self._recipe, self.context.runtime, self._report)
        moved.context.findings.take_over(self.context.findings)
        return moved

    def run(self, passes: Iterable[Pass]) -> None:
        for item in passes:
            module, name = item.home.split(":")
            jobs: PassFunction = getattr(import_module(f"normfold.passes.{module}"), name)
            while True:
                before = len(self._report.rewrites)
                for job in jobs(self.context):
                    self.do(job, item)
                if not item.until_stable or len(self._report.rewrites) == before:
                    break

    def do(self, job: Job, item: Pass) -> None:
        try:
            if (proposal := job.plan()) is None:
                return
            if proposal.patches and item.name in self._recipe.skip:
                raise Refusal(Reason.SKIPPED, f"--skip {item.name} was given")
            if not item.changes_outputs:
                self._verify(
                    proposal, [HOME] if item.at_home and self._providers else self._providers
                )
        except Refusal as refusal:
            job.refusal = refusal
            for site in job.sites:
                leave(site, refusal)
            return
        job.added = self._apply(proposal, item.name)
        self.context.added[item.name].update(job.added)
        for site in job.sites:
            settle(site, proposal.outcome, proposal.form, proposal.remainder)
        if kind := proposal.mode_change:
            self._report.mode_changes[kind] = self._report.mode_changes.get(kind, 0) + 1

    def _verify(self, proposal: Proposal, providers: list[str]) -> None:
        """Refuses unless every patch passes its own check on every provider."""
        patches = proposal.patches
        if proposal.opset is not None and providers:
            patches = upgrade.one_of_each_kind(patches, self._model.facts)
        for provider in providers:
            for found in self._check.run(patches, provider, proposal.opset):
                # An op such as NonMaxSuppression needs valid inputs; the whole model has them.
                if proposal.is_required and found.verdict is Verdict.INCONCLUSIVE:
                    continue
                self._report.comparisons.append(found)
                if found.verdict is not Verdict.AGREE:
                    raise _refusal(found, proposal)
        if not proposal.is_required:
            self._require_accuracy(proposal, providers)

    def _require_accuracy(self, proposal: Proposal, providers: list[str]) -> None:
        for patch, provider, real in product(proposal.patches, providers, self._real):
            found = self._check.on_real_values(patch, provider, real)
            if found is not None and found.verdict is Verdict.DIFFER:
                is_fusion = proposal.outcome == "fused"
                raise Refusal(
                    Reason.UNSTABLE_KERNEL if is_fusion else Reason.ILL_CONDITIONED,
                    f"its rewrite is inaccurate on the inputs of the check: {found.facts()}",
                )

    def _apply(self, proposal: Proposal, rule: str) -> list[ir.Node]:
        editor, facts, added = self._model.editor, self._model.facts, []
        if proposal.opset is not None:
            editor.begin()
            upgrade.declare(facts.model, proposal.opset)
        if proposal.ir_version is not None:
            editor.begin()
            facts.model.ir_version = proposal.ir_version
        if proposal.obsolete:
            outputs = [value for value in proposal.obsolete if value.is_graph_output()]
            self._report.dropped_outputs += [value.name or "" for value in outputs]
            editor.drop_outputs(outputs)
            editor.discard(proposal.obsolete)
        for patch in proposal.patches:
            place = facts.current(patch.anchor).name or ""
            old, new = editor.apply(patch)
            kinds = [[node.op_type for node in group] for group in (old, new)]
            self._report.rewrites.append(Rewrite(rule, place, *kinds))
            added += new
        return added


def _refusal(found: Comparison, proposal: Proposal) -> Refusal:
    if proposal.opset is not None:
        return Refusal(Reason.OPSET_TOO_LOW, f"'{found.name}' would change its values there")
    if found.verdict is Verdict.DIFFER:
        return Refusal(Reason.CHECK_FAILED, f"it failed its own check: {found.facts()}")
    because = f"its rewrite could not be checked: {found.facts()}"
    return Refusal(Reason.CHECK_IMPOSSIBLE, because, "--no-check applies it unchecked")
