"""Set aside the differences between outputs that mean nothing to whoever reads them."""

from normfold.graph.dataflow import Dataflow
from normfold.options import Feeds
from normfold.runners.model import ModelRunner
from normfold.verify import limits
from normfold.verify.measure import metrics
from normfold.verify.measure.padding import Padding, blanked
from normfold.verify.measure.ties import Ties


class Excuses:
    """For one input."""

    def __init__(
        self, trusted: ModelRunner, candidate: ModelRunner, flow: Dataflow, feeds: Feeds
    ) -> None:
        """`flow` is the candidate's. What a mask hides is learnt from the `trusted` model."""
        self.ties, self.padding = Ties(candidate, flow, feeds), Padding(trusted, flow, feeds)

    def applied(self, expected: Feeds, actual: Feeds, notes: list[str] | None = None) -> Feeds:
        """`actual` with the expected values in such places. `notes` gets a word on each."""
        notes = [] if notes is None else notes
        result = self.ties.settled(expected, actual)
        for name, value in expected.items():
            error = metrics.gap(value, result[name]).error
            if result[name] is not actual[name] and error < metrics.gap(value, actual[name]).error:
                notes.append(f"'{name}' differs in near ties, or in the order of its rows.")
            hidden = self.padding.suspected(value) if error else None
            if hidden is None or not value[hidden].any():
                continue  # Where the reference clears them, a caller may rely on that.
            rest = blanked(value, result[name], hidden)
            is_worth_a_run = metrics.gap(value, rest).error * limits.CLEARLY_MORE < error
            if is_worth_a_run and self.padding.where(value) is not None:
                result[name] = rest
                notes.append(
                    f"'{name}' was not judged at the positions that '{self.padding.name}' hides."
                )
        return result
