"""What a check hands back to the gate."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from normfold.errors import Killed, LoadError, OutOfMemory, RunError, TimedOut
from normfold.options import Feeds
from normfold.records import Comparison, Fidelity, Generation, Loss, Verdict
from normfold.runners.runtime import Placement

WHOLE = "the whole model"


@dataclass
class Outcome:
    """Comparisons, and the inputs that show the first of them to fail."""

    comparisons: list[Comparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    feeds: Feeds | None = None
    layer_feeds: Feeds | None = None  # Those of the faulty layer.
    placement: Placement = field(default_factory=Placement)  # Of the candidate.
    losses: list[Loss] = field(default_factory=list)
    spread: str = ""  # Which kinds of layer those come from.
    fidelity: list[Fidelity] = field(default_factory=list)
    generations: list[Generation] = field(default_factory=list)
    candidate_fails: bool = False  # It does not run, although the reference does.
    is_noise: bool = False  # Next to nothing is left of one of its outputs.

    @property
    def agrees(self) -> bool:
        return all(item.verdict is Verdict.AGREE for item in self.comparisons)

    def has(self, verdict: Verdict) -> bool:
        return first(self.comparisons, verdict) is not None

    def put_first(self, layers: "Outcome") -> None:
        """A faulty layer says more than the outputs that it spoils."""
        self.comparisons = [*layers.comparisons, *self.comparisons]
        self.losses, self.spread, self.layer_feeds = layers.losses, layers.spread, layers.feeds

    def add(self, further: "Outcome") -> None:
        """Take in what a further check found, with its inputs."""
        self.generations += further.generations
        if further.comparisons:
            self.comparisons += further.comparisons
            self.feeds = further.feeds or self.feeds
            self.candidate_fails |= further.candidate_fails

    def stop(self, provider: str, verdict: Verdict, detail: str, name: str = WHOLE) -> "Outcome":
        """End with a finding about the models as a whole."""
        self.comparisons.append(Comparison("model", name, provider, verdict, detail=detail))
        return self


def first(comparisons: Iterable[Comparison], verdict: Verdict) -> Comparison | None:
    return next((item for item in comparisons if item.verdict is verdict), None)


def verdict_on(error: RunError) -> Verdict:
    """A missing op or a lack of memory may be this machine's fault. A refused input is not."""
    is_unclear = isinstance(error, LoadError | OutOfMemory | Killed | TimedOut)
    return Verdict.INCONCLUSIVE if is_unclear else Verdict.DIFFER
