"""Judge the layers in which two models differ, along each of their branches."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from normfold.errors import RunError
from normfold.io import protos
from normfold.io.stored_model import StoredModel
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.records import Verdict
from normfold.verify import explain
from normfold.verify.measure.alone import Finding
from normfold.verify.measure.faults import Faults
from normfold.verify.measure.padding import Padding
from normfold.verify.outcome import Outcome
from normfold.verify.pair.side import Models, Side
from normfold.verify.pair.sides import Sides

Choices = tuple[bool, ...]
_WORKING = table.names(Trait.LINEAR | Trait.ARITHMETIC | Trait.UNARY) - {"Identity"}


@dataclass
class LayerCheck:
    """With `is_lossy`, layers may have other number formats, whose loss may be `is_permitted`."""

    models: Models
    paddings: list[Padding]  # Of the usual inputs, which are tried for other branches too.
    is_lossy: bool
    is_permitted: bool

    def run(self, feeds: Feeds, *, doubts_twins: bool = False) -> tuple[Outcome, list[Finding]]:
        provider, doubts = self.models.new.provider, Outcome()
        try:
            choices = self._branches(feeds)
            found = self._along(choices, feeds).run(doubts_twins=doubts_twins)
        except RunError as error:
            detail = f"the layers could not be run one by one: {error}"
            return doubts.stop(provider, Verdict.INCONCLUSIVE, detail, "the layers"), []
        for at, node in enumerate(_with_layers(self.models.old.model)[: len(choices)]):
            flipped = (*choices[:at], not choices[at], *choices[at + 1 :])
            taking = (own.feeds for own in self.paddings if self._branches(own.feeds) == flipped)
            try:
                found += self._along(flipped, next(taking, feeds)).run()
            except RunError:
                detail = f"no input takes the other branch of '{node.output[0]}'; try --inputs"
                # An If without weights mostly mends shapes that are not there.
                if protos.has_weights(node):
                    doubts.stop(provider, Verdict.INCONCLUSIVE, detail)
        outcome = explain.of_layers(found)
        outcome.add(doubts)
        return outcome, found

    def aimed(self, feeds: Feeds, *, differs: bool) -> Outcome:
        """Only the segments that a witness has something new to say about."""
        try:
            faults = self._along(self._branches(feeds), feeds)
            return explain.of_layers(
                faults.first_aimed() if differs else faults.run(only_aimed=True)
            )
        except RunError:  # The candidate refuses this input, which its outputs show.
            return Outcome()

    def _branches(self, feeds: Feeds) -> Choices:
        """Those that both models take. An exact If is judged whole, on both of its branches."""
        if not self.is_lossy or not _with_layers(self.models.old.model):
            return ()
        old, new = (_taken(side, feeds) for side in (self.models.old, self.models.new))
        return old if old == new else ()

    def _along(self, choices: Choices, feeds: Feeds) -> Faults:
        models, known = self.models, (own for own in self.paddings if own.feeds is feeds)
        runners = (own.runner.of(_inlined(own.model, choices)) for own in (models.old, models.new))
        padding = next(known, None) or Padding(models, feeds)
        return Faults(Sides(runners, padding, lossy=self.is_lossy), self.is_permitted)


def _with_layers(model: StoredModel) -> list[onnx.NodeProto]:
    """The Ifs of the main graph that compute something, unlike those that only squeeze."""
    ifs = (node for node in model.proto.graph.node if node.op_type == "If")
    return [node for node in ifs if any(inner.op_type in _WORKING for inner in protos.walk([node]))]


def _taken(side: Side, feeds: Feeds) -> Choices:
    names = [node.input[0] for node in _with_layers(side.model)]
    values = {n: side.model.tensor(t).numpy() for n in names if (t := side.stored(n)) is not None}
    values.update(side.traced(set(names), feeds))
    return tuple(bool(values[name].item()) for name in names)


def _inlined(stored: StoredModel, choices: Sequence[bool]) -> StoredModel:
    """With one branch of each If in its place, so that the layers inside can run one by one."""
    if not choices:
        return stored
    chosen = {node.output[0]: choice for node, choice in zip(_with_layers(stored), choices)}
    model = protos.copied(stored.proto)
    graph, outer = model.graph, _defined(model.graph)
    del graph.node[:]
    for node in map(protos.copied, stored.proto.graph.node):
        if (choice := chosen.get(node.output[0])) is None:
            graph.node.append(node)
            continue
        side = "then_branch" if choice else "else_branch"
        body = next(attribute.g for attribute in node.attribute if attribute.name == side)
        # A name inside may be that of another If, or of a later tensor outside.
        clashing = _defined(body) & (_defined(graph) | outer)
        names = {name: f"{node.output[0]}/{name}" for name in clashing}
        protos.rename(body, names)
        graph.initializer.extend(body.initializer)
        graph.node.extend(body.node)
        for inner, name in zip((info.name for info in body.output), node.output):
            graph.node.add(op_type="Identity", input=[names.get(inner, inner)], output=[name])
    return StoredModel(model, stored.weights)


def _defined(graph: onnx.GraphProto) -> set[str]:
    made = {name for node in graph.node for name in node.output if name}
    return made.union(tensor.name for tensor in graph.initializer)
