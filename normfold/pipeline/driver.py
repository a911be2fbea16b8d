"""Takes patches from rules, checks each alone, applies it, and keeps the record."""

from collections.abc import Collection
from dataclasses import dataclass, field

import onnx_ir as ir

from normfold.errors import InputError
from normfold.graph import nodes, opset
from normfold.graph.exactness import Exactness
from normfold.graph.patch import Patch
from normfold.graph.workspace import Workspace
from normfold.records import Comparison, Rewrite, Site, Verdict
from normfold.remarks import Reason, Refusal
from normfold.target import OLDEST_RUNNABLE_OPSET, Target
from normfold.verify.runtime import Runtime
from normfold.verify.sites import RewriteCheck


@dataclass
class Driver:
    workspace: Workspace
    runtime: Runtime
    target: Target = Target.ONNXRUNTIME
    skip: Collection[str] = ()
    check: bool = False
    sites: list[Site] = field(default_factory=list)
    rewrites: list[Rewrite] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    mode_changes: dict[str, int] = field(default_factory=dict)
    dropped_outputs: list[str] = field(default_factory=list)
    # Sites by the name of their output, so that later stages add to them instead of repeating them.
    _by_name: dict[str, Site] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.facts = self.workspace.facts
        self.exactness = Exactness(self.facts)
        self._check = RewriteCheck(self.workspace, self.runtime, self.exactness, self.target)
        self.progress = self.runtime.settings.progress

    def nodes(self) -> list[ir.Node]:
        return list(nodes.walk(self.facts.model.graph))

    def site(self, kind: str, value: ir.Value, *, shared: bool = True) -> Site:
        name = value.name or ""
        key = name if value.graph is self.facts.model.graph else f"{name} in {id(value.graph)}"
        if key not in self._by_name or not shared:
            graph, dtype = value.graph, self.facts.dtype(value)
            scope = "" if graph is self.facts.model.graph or graph is None else graph.name or "body"
            site = Site(kind, name, scope=scope, dtype=dtype.numpy().name if dtype else None)
            self._by_name[key] = site
            self.sites.append(site)
        return self._by_name[key]

    def require_rule(self, rule: str) -> None:
        if rule in self.skip:
            raise Refusal(Reason.SKIPPED, f"--skip {rule} was given")

    def verify(self, patch: Patch, version: int | None = None) -> None:
        """Refuses a patch that does not pass its own check on every provider."""
        for provider in self.runtime.settings.providers if self.check else ():
            found = self._check.run(patch, provider, version)
            self.comparisons.append(found)
            if found.verdict is Verdict.DIFFER:
                raise Refusal(Reason.CHECK_FAILED, f"it failed its own check: {found.facts()}")
            if found.verdict is not Verdict.AGREE:
                raise Refusal(
                    Reason.CHECK_IMPOSSIBLE,
                    f"its rewrite could not be checked: {found.facts()}",
                    "--no-check applies it unchecked",
                )

    def apply(self, patch: Patch, *, changes_outputs: bool = False) -> list[ir.Node]:
        """Returns the nodes added. A switch of mode cannot be checked against the old nodes."""
        self.require_rule(patch.rule)
        if not changes_outputs:
            self.verify(patch)
        return self._edit(patch)

    def raise_opset(self, version: int) -> None:
        """Refuses, and changes nothing, if some node has no equal in that opset."""
        patches = opset.plan(self.facts, version)
        is_runnable = self.facts.opset >= OLDEST_RUNNABLE_OPSET
        for patch in opset.one_of_each_kind(patches, self.facts) if is_runnable else ():
            try:
                self.verify(patch, version)
            except Refusal as refusal:
                if refusal.reason is Reason.CHECK_FAILED:
                    because = f"'{patch.anchor.name}' would change its values there"
                    raise Refusal(Reason.OPSET_TOO_LOW, because) from None
                self.comparisons.pop()  # It needs valid inputs, so only the whole model shows it.
        opset.declare(self.facts.model, version)
        self.workspace.editor.begin()
        for patch in patches:
            self._edit(patch)

    def make_runnable(self) -> None:
        """Lift a model from an opset that onnxruntime has dropped."""
        if not 0 < self.facts.opset < OLDEST_RUNNABLE_OPSET:
            return
        try:
            self.raise_opset(OLDEST_RUNNABLE_OPSET)
        except Refusal as refusal:
            raise InputError(
                f"{self.workspace.label} has opset {self.facts.opset}, which onnxruntime does not "
                f"run, and {refusal.because}; export it again at a newer opset"
            ) from None

    def _edit(self, patch: Patch) -> list[ir.Node]:
        place = self.facts.current(patch.anchor).name or ""
        removed, added = self.workspace.editor.apply(patch)
        kinds = [[node.op_type for node in group] for group in (removed, added)]
        self.rewrites.append(Rewrite(patch.rule, place, *kinds))
        return added

    def count_mode_change(self, kind: str) -> None:
        self.mode_changes[kind] = self.mode_changes.get(kind, 0) + 1


def settle(site: Site, outcome: str, form: str = "", refusal: Refusal | None = None) -> None:
    site.outcome, site.form = outcome, form
    site.reason = refusal.reason.value if refusal else None
    site.because, site.remedy = (refusal.because, refusal.remedy) if refusal else ("", "")


def leave(site: Site, refusal: Refusal) -> None:
    """Record why nothing more was done. What was done to the site before still stands."""
    settle(site, site.outcome, site.form, refusal)
