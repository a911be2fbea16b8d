"""Where a comparison of the outputs could not have shown a fault, try a sharper one."""

from contextlib import suppress
from dataclasses import dataclass, replace

from normfold.errors import RunError
from normfold.graph import saturation
from normfold.inputs.generate import Sample
from normfold.inputs.samples import Samples
from normfold.io import tensors
from normfold.io.tensors import MASKED
from normfold.options import Feeds
from normfold.providers import HOME
from normfold.records import Verdict
from normfold.runners import half
from normfold.runners.float64 import in_float64
from normfold.runners.model import ModelRunner
from normfold.verify import limits
from normfold.verify.measure import decisions, formats, metrics
from normfold.verify.measure.outputs import OutputCheck
from normfold.verify.outcome import Outcome
from normfold.verify.pair.side import Side


@dataclass
class SecondOpinions:
    """`coarse` are the outputs that may lose what their number formats must."""

    reference: ModelRunner
    candidate: ModelRunner
    samples: Samples
    coarse: set[str]

    def sharpened(self, outcome: Outcome) -> Outcome:
        """The outcome as it is, unless it is blunt and another way of comparing gives a verdict."""
        if outcome.candidate_fails:
            return outcome
        if not outcome.agrees:
            outcome = self._minding_overflow(outcome)
        if not outcome.agrees:
            with suppress(RunError):
                outcome = self._with_the_same_decisions() or outcome
        if outcome.has(Verdict.DIFFER) or self.reference.runtime.settings.tolerance:
            return outcome
        is_float32 = formats.limit(self.reference.model) == limits.FLOAT32_ERROR
        blunt = limits.FAR_MORE * metrics.WHOLE_MODEL_ERROR
        is_loose = is_float32 and any((item.limit or 0) > blunt for item in outcome.comparisons)
        with suppress(RunError):  # The changed models do not run, so the first outcome stands.
            if is_loose or outcome.has(Verdict.INCONCLUSIVE):
                outcome = self._before_saturation() or outcome
            if is_float32 and outcome.has(Verdict.INCONCLUSIVE):
                outcome = self._against_float64() or outcome
        return outcome

    def _minding_overflow(self, outcome: Outcome) -> Outcome:
        """Name an overflow. If only the reference has it, hold the candidate to what was meant."""
        spoiled = (s.feeds for s in self.samples.usual if tensors.has_nan([*s.outputs.values()]))
        feeds = next(spoiled, outcome.feeds or self.samples.feeds[0])
        old, new = (Side(side, feeds).overflow(feeds) for side in (self.reference, self.candidate))
        if old and not new:
            with suppress(RunError):
                exact = self.reference.of(half.in_float32(self.reference.model))
                meant = self._compare(exact, self.candidate, is_exact=True)
                meant.notes.append(f"The reference {old}, so it was run in float32.")
                return meant
        causes = [
            f"the {who} {how}" for who, how in (("reference", old), ("candidate", new)) if how
        ]
        for item in outcome.comparisons:
            if item.verdict is not Verdict.AGREE:
                item.detail = metrics.joined(*causes, item.detail)
        return outcome

    def _with_the_same_decisions(self) -> Outcome | None:
        reference, candidate = self.reference, self.candidate
        if (shared := decisions.shared(reference, candidate, self.samples.feeds)) is None:
            return None
        found = self._compare(
            reference.of(shared.reference), candidate.of(shared.candidate), shared.feeds
        )
        found.feeds = self.samples.feeds[0]
        found.notes.append(
            "Rounding tips a near tie inside the models, so they were compared up to each such "
            "decision, and from the reference's decisions on."
        )
        return found if found.agrees else None

    def _before_saturation(self) -> Outcome | None:
        """A final Sigmoid or Softmax may flatten everything; then judge what goes into it."""
        old, new, ops = saturation.removed(self.reference.model, self.candidate.model)
        found = self._compare(self.reference.of(old), self.candidate.of(new)) if ops else None
        if found is None or found.has(Verdict.INCONCLUSIVE):
            return None
        worst = (item.worst for item in found.comparisons if item.worst)
        if any(max(item.reference, item.candidate) < -MASKED for item in worst):
            return None  # A mask's fill, whose size the Softmax did not see.
        for item in found.comparisons:
            if item.name in ops:
                item.detail = metrics.joined(f"before its {ops[item.name]}", item.detail)
        names = ", ".join(f"'{name}' before its {op}" for name, op in ops.items())
        found.notes.append(f"The outputs hardly vary on these inputs, so this judges {names}.")
        return found

    def _against_float64(self) -> Outcome | None:
        """The reference's own rounding may be what is loud, as with E[x²] − E[x]²."""
        exact = ModelRunner(self.reference.runtime, HOME, in_float64(self.reference.model))
        old, new = ([*r.run(self.samples.feeds[:1])[0].values()] for r in (exact, self.candidate))
        if metrics.gap(old, new).error > limits.CHAOS:  # One input shows that this is no help.
            return None
        found = self._compare(exact, self.candidate)
        found.notes.append("The reference is inaccurate in float32, so it was run in float64.")
        return found if found.agrees else None

    def _compare(
        self,
        reference: ModelRunner,
        candidate: ModelRunner,
        feeds: list[Feeds] | None = None,
        *,
        is_exact: bool = False,
    ) -> Outcome:
        feeds = feeds or self.samples.feeds
        samples = replace(self.samples, usual=list(map(Sample, feeds, reference.run(feeds))))
        return OutputCheck(reference, candidate, samples, self.coarse, is_exact=is_exact).run()
