"""Judge the layers in which two models differ, along each of their branches."""

from dataclasses import dataclass, field

from normfold.errors import RunError
from normfold.io import protos
from normfold.options import Feeds
from normfold.records import Verdict
from normfold.verify import explain
from normfold.verify.measure.alone import Finding
from normfold.verify.measure.faults import Faults
from normfold.verify.measure.padding import Padding
from normfold.verify.outcome import Outcome
from normfold.verify.pair import branches
from normfold.verify.pair.branches import Choices
from normfold.verify.pair.side import Models
from normfold.verify.pair.sides import Sides
from normfold.verify.pair.walk import Changed


@dataclass
class LayerCheck:
    """With `is_lossy`, layers may have other number formats, whose loss may be `is_permitted`."""

    models: Models
    paddings: list[Padding]  # Of the usual inputs, which are tried for other branches too.
    is_lossy: bool
    is_permitted: bool
    _changed: Changed = field(default_factory=lambda: Changed(set(), set(), set()))

    def run(self, feeds: Feeds, *, doubts_twins: bool = False) -> tuple[Outcome, list[Finding]]:
        provider, doubts = self.models.new.provider, Outcome()
        try:
            choices = self._branches(feeds)
            found = self._along(choices, feeds).run(doubts_twins=doubts_twins)
        except RunError as error:
            detail = f"the layers could not be run one by one: {error}"
            return doubts.stop(provider, Verdict.INCONCLUSIVE, detail, "the layers"), []
        for at, node in enumerate(branches.with_layers(self.models.old.model)[: len(choices)]):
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
        if not self.is_lossy or not branches.with_layers(self.models.old.model):
            return ()
        old, new = (branches.taken(side, feeds) for side in (self.models.old, self.models.new))
        return old if old == new else ()

    def _along(self, choices: Choices, feeds: Feeds) -> Faults:
        models, known = self.models, (own for own in self.paddings if own.feeds is feeds)
        runners = (
            own.runner.of(branches.inlined(own.model, choices)) for own in (models.old, models.new)
        )
        padding = next(known, None) or Padding(models, feeds)
        sides = Sides(runners, padding, lossy=self.is_lossy)
        return Faults(sides, self.is_permitted, self._changed)
