"""The sites that the passes come across, as they go into the report."""

import onnx_ir as ir

from normfold.analysis.affine import batch_norm
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.ops import table
from normfold.records import Report, Site
from normfold.remarks import Refusal


class Findings:
    """Adds to a report. A site that several passes work on stands in it once."""

    def __init__(self, facts: Facts, report: Report) -> None:
        self._facts, self.report = facts, report
        self._by_name: dict[str, Site] = {}

    def site(self, kind: str, value: ir.Value, *, shared: bool = True) -> Site:
        """The site that ends in this value; always a new one, unless it is `shared`."""
        name, graph, key = value.name or "", value.graph, self._key(value)
        is_main = graph is self._facts.model.graph
        if key not in self._by_name or not shared:
            dtype = self._facts.dtype(value)
            scope = "" if is_main or graph is None else graph.name or "body"
            site = Site(kind, name, scope=scope, dtype=dtype.numpy().name if dtype else None)
            self._by_name[key] = site
            self.report.sites.append(site)
        return self._by_name[key]

    def forget(self, value: ir.Value) -> None:
        """For a site that turns out to be something else."""
        if (site := self._by_name.pop(self._key(value), None)) is not None:
            self.report.sites[:] = [other for other in self.report.sites if other is not site]

    def take_over(self, earlier: "Findings") -> None:
        """Go on with the sites of another copy of the model.

        A BatchNorm that this copy knows by another name is forgotten, as it will be found again.
        """
        names = {value.name for node in self._facts.model.graph for value in node.outputs}
        self._by_name = {key: site for key, site in earlier._by_name.items() if key in names}
        kept = set(map(id, self._by_name.values()))
        self.report.sites[:] = [
            site for site in self.report.sites if id(site) in kept or not site.kind.endswith("Norm")
        ]

    def has_site(self, value: ir.Value) -> bool:
        return self._key(value) in self._by_name

    def _key(self, value: ir.Value) -> str:
        is_main = value.graph is self._facts.model.graph
        return f"{value.name}" if is_main else f"{value.name} in {id(value.graph)}"

    def batch_norm(self, node: ir.Node) -> Site:
        is_instance = batch_norm.is_instance_norm(node, self._facts)
        site = self.site("InstanceNorm" if is_instance else "BatchNorm", node.outputs[0])
        if rank := self._facts.rank(node.outputs[0]):
            site.axes = [*([] if is_instance else [0]), *range(2, rank)]
        site.epsilon = nodes.epsilon(node)
        site.mode = "train" if nodes.is_training(node) else site.mode
        return site

    def native(self, node: ir.Node) -> Site:
        """A norm that is one op already, of the standard or of onnxruntime."""
        kind = table.of(node).norm
        site = self.site(kind, node.outputs[0])
        first = {"InstanceNorm": 2, "GroupNorm": 1}.get(kind)
        if rank := self._facts.rank(node.outputs[0]):
            site.axes = list(range(rank))[first or nodes.attribute(node, "axis", -1) :]
        site.epsilon = nodes.epsilon(node)
        site.groups = nodes.attribute(node, "num_groups", nodes.attribute(node, "groups"))
        site.overflow_risk = nodes.attribute(node, "stash_type") == ir.DataType.FLOAT16
        settle(site, "native", node.op_type)
        return site

    def note(self, text: str) -> None:
        self.report.notes.append(text)


def settle(site: Site, outcome: str, form: str = "", refusal: Refusal | None = None) -> None:
    site.outcome, site.form = outcome, form
    site.reason = refusal.reason.value if refusal else None
    site.because, site.remedy = (refusal.because, refusal.remedy) if refusal else ("", "")


def leave(site: Site, refusal: Refusal) -> None:
    """Record why nothing more was done. What was done to the site before still stands."""
    settle(site, site.outcome, site.form, refusal)
