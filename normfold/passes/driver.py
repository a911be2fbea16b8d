"""Runs the passes: checks each proposal, has the editor apply it, and records what became of it."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from itertools import product

import onnx_ir as ir

from normfold.errors import RunError
from normfold.graph.editable_model import EditableModel
from normfold.graph.opset import upgrade
from normfold.graph.recoding import Recoding
from normfold.inputs.sizes import Implied
from normfold.io import protos
from normfold.io.stored_model import StoredModel
from normfold.options import Feeds
from normfold.passes.findings import Findings, leave, settle
from normfold.passes.jobs import Context, Job, PassFunction, Proposal
from normfold.passes.recipe import Recipe
from normfold.passes.registry import Pass, Relation
from normfold.providers import HOME, for_layers
from normfold.records import Comparison, Report, Rewrite, Verdict
from normfold.remarks import Reason, Refusal
from normfold.runners.runtime import Runtime
from normfold.verify.rewrites import whole_model
from normfold.verify.rewrites.check import RewriteCheck
from normfold.verify.rewrites.real_values import RealValues
from normfold.verify.rewrites.recoding import RecodingCheck

_EVERYWHERE = "the whole model"


class Driver:
    """The only caller of the editor, and the only part of `passes/` that knows of checks."""

    def __init__(
        self, model: EditableModel, recipe: Recipe, runtime: Runtime, report: Report
    ) -> None:
        self._recipe, self._runtime, self._report = recipe, runtime, report
        self._providers = for_layers(runtime.settings.providers) if recipe.check else []
        self.has_changed_outputs = False
        self.late_checks: list[
            Comparison
        ] = []  # Of what was applied first; they count at the gate.
        self._open(model)

    def _open(self, model: EditableModel) -> None:
        recipe, runtime = self._recipe, self._runtime
        self._model = model
        self.context = Context(model, recipe, runtime, Findings(model.facts, self._report))
        self._check = RewriteCheck(model, runtime, self.context.exactness, recipe.target)
        self._real = [RealValues(model, runtime, feeds) for feeds in recipe.hard_inputs]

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
            if (proposal.patches or proposal.recoding) and item.name in self._recipe.skip:
                raise Refusal(Reason.SKIPPED, f"--skip {item.name} was given")
            if proposal.models is not None:
                self._take_model(proposal.models, item.name)
            elif item.relation in (Relation.EQUAL, Relation.LOWERED):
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
        self.has_changed_outputs |= proposal.is_on_purpose or bool(proposal.mode_change)
        if kind := proposal.mode_change:
            self._report.mode_changes[kind] = self._report.mode_changes.get(kind, 0) + 1

    def _take_model(self, models: tuple[StoredModel, StoredModel], rule: str) -> None:
        """Go on with another model if it passes the gate, and keep the sites that were found."""
        traits, findings = models[0].traits, self.context.findings
        if self._providers:
            # Until the later passes have run, the model may not load on the providers.
            may_not_load = any(self._recipe.target.objections(traits)) or traits.foreign_ops
            places, implied = (
                [HOME] if may_not_load else self._providers,
                Implied.of(self._model.facts),
            )
            found = whole_model.check(self._runtime, models, implied, places, f"--{rule}")
            self._report.comparisons += list(found)
        old, new = (Counter(n.op_type for n in protos.all_nodes(model.proto)) for model in models)
        removed, added = (sorted(ops.elements()) for ops in (old - new, new - old))
        self._report.rewrites.append(Rewrite(rule, _EVERYWHERE, removed, added))
        self._open(EditableModel(models[1], inline=set()))
        self.context.findings.take_over(findings)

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
        if proposal.recoding is not None:
            added = self._recode(proposal.recoding, list(proposal.inputs))
            self._report.rewrites.append(Rewrite(rule, _EVERYWHERE, [], [n.op_type for n in added]))
        for patch in proposal.patches:
            place = facts.current(patch.anchor).name or ""
            old, new = editor.apply(patch)
            kinds = [[node.op_type for node in group] for group in (old, new)]
            self._report.rewrites.append(Rewrite(rule, place, *kinds))
            added += new
        return added

    def _recode(self, plan: Recoding, inputs: list[Feeds]) -> list[ir.Node]:
        """Other number formats are the gate's to judge, layer by layer."""
        check = None
        if self._providers and plan.changed():
            with suppress(RunError):  # The gate will say that the model does not run.
                check = RecodingCheck(self._model, self._runtime, plan.changed(), inputs)
        added = self._model.editor.recode(plan)
        if check is not None:
            self.late_checks.append(check.result())
        return added


def _refusal(found: Comparison, proposal: Proposal) -> Refusal:
    if proposal.opset is not None:
        return Refusal(Reason.OPSET_TOO_LOW, f"'{found.name}' would change its values there")
    if found.verdict is Verdict.DIFFER:
        return Refusal(Reason.CHECK_FAILED, f"it failed its own check: {found.facts()}")
    because = f"its rewrite could not be checked: {found.facts()}"
    return Refusal(Reason.CHECK_IMPOSSIBLE, because, "--no-check applies it unchecked")
