"""Judge the layers in which two models differ, along each of their branches."""

from dataclasses import dataclass, field

from normfold.errors import RunError
from normfold.options import Feeds
from normfold.records import Comparison, Verdict
from normfold.runners.model import ModelRunner
from normfold.verify import explain
from normfold.verify.inputs.thresholds import Threshold
from normfold.verify.measure.faults import Faults
from normfold.verify.measure.padding import Padding
from normfold.verify.outcome import Outcome
from normfold.verify.pair import branches
from normfold.verify.pair.sides import Sides


@dataclass
class LayerCheck:
    """With `is_lossy`, layers may have other number formats, whose loss may be `is_permitted`."""

    runners: tuple[ModelRunner, ModelRunner]
    is_lossy: bool
    is_permitted: bool
    # After a run: what a search for witnesses has to go on.
    unprobed: list[Threshold] = field(default_factory=list)
    read_inputs: set[str] = field(default_factory=set)

    def run(self, feeds: Feeds, others: list[Feeds], *, doubts_twins: bool = False) -> Outcome:
        """The `others` are tried for the branches that `feeds` do not take."""
        reference, provider = self.runners[0], self.runners[1].provider
        doubts = Outcome()
        try:
            choices = self._branches(feeds)
            found = self._along(choices, feeds).run(doubts_twins=doubts_twins)
        except RunError as error:
            detail = f"the layers could not be run one by one: {error}"
            return Outcome(
                [Comparison("model", "the layers", provider, Verdict.INCONCLUSIVE, detail=detail)]
            )
        for at, node in enumerate(branches.with_layers(reference.model)[: len(choices)]):
            flipped = (*choices[:at], not choices[at], *choices[at + 1 :])
            taking = (other for other in others if self._branches(other) == flipped)
            try:
                found += self._along(flipped, next(taking, feeds)).run()
            except RunError:
                detail = f"no input takes the other branch of '{node.output[0]}'; try --inputs"
                if branches.has_weights(node):  # Others mostly mend shapes that are not there.
                    doubts.stop(provider, Verdict.INCONCLUSIVE, detail)
        self.unprobed = [item for finding in found for item in finding.unprobed]
        self.read_inputs = {name for finding in found for name in finding.read_inputs}
        outcome = explain.of_layers(found)
        outcome.add(doubts)
        return outcome

    def aimed(self, feeds: Feeds) -> Outcome:
        """Only the segments that a witness has something new to say about."""
        try:
            return explain.of_layers(self._along(self._branches(feeds), feeds).run(only_aimed=True))
        except RunError:  # The candidate refuses this input, which its outputs show.
            return Outcome()

    def _branches(self, feeds: Feeds) -> branches.Choices:
        """Those that both models take. An exact If is judged whole, on both of its branches."""
        if not self.is_lossy or not branches.with_layers(self.runners[0].model):
            return ()
        old, new = (branches.taken(runner, feeds) for runner in self.runners)
        return old if old == new else ()

    def _along(self, choices: branches.Choices, feeds: Feeds) -> Faults:
        runners = (side.of(branches.inlined(side.model, choices)) for side in self.runners)
        sides = Sides(runners, feeds, lossy=self.is_lossy)
        return Faults(sides, Padding(sides.old.runner, sides.old, feeds), self.is_permitted)
