"""Set aside the differences between outputs that mean nothing to whoever reads them."""

from functools import cached_property

from normfold.graph.dataflow import Dataflow
from normfold.options import Feeds
from normfold.runners.model import ModelRunner
from normfold.runners.runner import Runner
from normfold.verify.measure import metrics
from normfold.verify.measure.padding import Padding
from normfold.verify.measure.ties import Ties

_WORTH_IT = 3  # Times by which the error must shrink before a mask is put to the test.


class Excuses:
    """For one input."""

    def __init__(
        self, reference: Runner, candidate: ModelRunner, flow: Dataflow, feeds: Feeds
    ) -> None:
        """`flow` is the candidate's."""
        self._trusted = reference if isinstance(reference, ModelRunner) else candidate
        self._flow, self._feeds = flow, feeds
        self._ties = Ties(candidate, flow, feeds)

    def applied(self, expected: Feeds, actual: Feeds, notes: list[str] | None = None) -> Feeds:
        """`actual` with the expected values in such places. `notes` gets a word on each."""
        notes = [] if notes is None else notes
        result = self._ties.settled(expected, actual)
        for name, value in expected.items():
            error = metrics.gap(value, result[name]).error
            if result[name] is not actual[name] and error < metrics.gap(value, actual[name]).error:
                notes.append(f"'{name}' differs in near ties, or in the order of its rows.")
            if not error or self._suspected is None:
                continue
            hidden = self._suspected.where(value)
            if hidden is not None and hidden.any() and not value[hidden].any():
                continue  # The reference clears them, and a caller may rely on that.
            blanked = self._suspected.blanked(value, result[name])
            if metrics.gap(value, blanked).error * _WORTH_IT < error and (padding := self.padding):
                result[name] = blanked
                notes.append(
                    f"'{name}' was not judged at the positions that '{padding.name}' hides."
                )
        return result

    def in_order(self, expected: Feeds, actual: Feeds) -> Feeds:
        return self._ties.in_order(expected, actual)

    @cached_property
    def _suspected(self) -> Padding | None:
        return Padding.suspected(self._flow, self._feeds)

    @cached_property
    def padding(self) -> Padding | None:
        found = self._suspected
        return found if found and found.is_real(self._trusted, self._feeds) else None
