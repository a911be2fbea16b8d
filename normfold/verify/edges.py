"""The whole-model check at the ends of what a model accepts: one row, one token, a long text."""

from contextlib import suppress

from normfold.records import Verdict
from normfold.verify import compare
from normfold.verify.inputs import Sample
from normfold.verify.process import RunError
from normfold.verify.whole import Outcome, WholeCheck


class EdgeCheck(WholeCheck):
    """Many models mean nothing at such sizes: only a mismatch or a failed candidate counts."""

    _SCOPES = ("output",)

    def __init__(self, usual: WholeCheck) -> None:
        """Follows a check that has run. The user's own inputs have no edge cases."""
        super().__init__(usual._runtime, usual._provider, usual._reference, usual._candidate)
        self._edges = usual._generator.edges() if usual._generator else []
        self._budget = usual._generator.budget if usual._generator else 0

    def run(self) -> Outcome:
        outcome = super().run() if self._edges else Outcome()
        failed = [item for item in outcome.comparisons if item.verdict is Verdict.DIFFER]
        failed = outcome.comparisons[-1:] if outcome.candidate_fails else failed
        return Outcome(failed, feeds=outcome.feeds)

    def _run_reference(self) -> list[str]:
        accepted = []
        for choices in self._edges:
            for feeds in choices:
                with suppress(RunError):  # A session of its own, as onnxruntime may even crash.
                    (outputs,) = self._run(self._reference, [feeds], budget=self._budget)
                    if not compare.has_nan(list(outputs.values())):
                        accepted.append(feeds)
                        break
        if not accepted:
            raise RunError("it accepts no extreme sizes")
        # Together, as the candidate gets them, so that random ops draw the same numbers.
        self._samples = list(map(Sample, accepted, self._run(self._reference, accepted)))
        return []
