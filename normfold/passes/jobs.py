"""What a pass and the driver exchange.

A pass is a function that yields jobs. The driver does each before it asks for the next, so the
pass always sees the graph as it is now.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias, TypeVar

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.editable_model import EditableModel
from normfold.graph.facts.exactness import Exactness
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Patch
from normfold.graph.recoding import Recoding
from normfold.io.stored_model import StoredModel
from normfold.options import Feeds
from normfold.passes.cost import Costs
from normfold.passes.findings import Findings
from normfold.passes.recipe import Recipe
from normfold.progress import track
from normfold.records import Site
from normfold.remarks import Refusal
from normfold.runners.runtime import Runtime

Item = TypeVar("Item")


@dataclass
class Proposal:
    """Patches that apply together or not at all, and what they make of the job's sites."""

    patches: list[Patch]
    outcome: str = ""
    form: str = ""
    remainder: Refusal | None = None  # Why it does not do all that one could wish.
    opset: int | None = None  # The opset that the model moves to with these patches.
    ir_version: int | None = None
    is_required: bool = False  # Apply it even if a patch cannot be run alone.
    mode_change: str = ""  # The kind of layer that it switches to eval mode.
    is_on_purpose: bool = False  # It changes the outputs in another way than that.
    recoding: Recoding | None = None  # In the place of patches, for many tensors at once.
    inputs: Sequence[Feeds] = ()  # Some that the model takes, to check its factors on.
    models: tuple[StoredModel, StoredModel] | None = None  # The model, and one to take its place.
    obsolete: Sequence[ir.Value] = ()  # Values that go with it, even if they are outputs.


@dataclass
class Job:
    """`plan` returns None if there is nothing to do, and raises `Refusal` if it must not."""

    plan: Callable[[], Proposal | None]
    sites: list[Site] = field(default_factory=list)
    # The driver fills these in, for a pass whose next job depends on this one.
    added: list[ir.Node] = field(default_factory=list)
    refusal: Refusal | None = None


class Context:
    """All that a pass may read."""

    def __init__(
        self, model: EditableModel, recipe: Recipe, runtime: Runtime, findings: Findings
    ) -> None:
        self.model, self.recipe, self.runtime, self.findings = model, recipe, runtime, findings
        self.facts, self.target, self.exactness = model.facts, recipe.target, Exactness(model.facts)
        self.costs = Costs(model.facts, recipe.target)
        self.added: dict[str, set[ir.Node]] = defaultdict(set)  # By the name of the pass.
        self._shared: dict[object, Any] = {}

    def nodes(self) -> list[ir.Node]:
        return list(nodes.walk(self.facts.model.graph))

    def walk(self, stage: str, wanted: Callable[[ir.Node], bool]) -> Iterator[ir.Node]:
        """The wanted nodes, less those that are removed on the way; progress shows as `stage`."""
        found = list(filter(wanted, self.nodes()))
        tracked = track(found, stage, self.runtime.settings.progress)
        return (node for node in tracked if node.graph is not None)

    def shared(self, make: Callable[["Context"], Item]) -> Item:
        """What `make` gives, made only once: for passes, or sweeps of one, that work together."""
        if make not in self._shared:
            self._shared[make] = make(self)
        found: Item = self._shared[make]
        return found

    def forget(self, make: Callable[["Context"], object]) -> None:
        """For what an edit has outdated."""
        self._shared.pop(make, None)


PassFunction: TypeAlias = Callable[[Context], Iterator[Job]]


def alone(patch: Patch | None) -> Proposal | None:
    """A patch that belongs to no site."""
    return None if patch is None else Proposal([patch])


def rule(rewrite: Callable[[ir.Node, Facts], Patch | None]) -> PassFunction:
    """Make a pass of a function that looks at one node."""

    def plan(node: ir.Node, facts: Facts) -> Proposal | None:
        return alone(rewrite(node, facts))

    def jobs(context: Context) -> Iterator[Job]:
        for node in context.walk("Rewriting", lambda node: True):
            yield Job(partial(plan, node, context.facts))

    return jobs
