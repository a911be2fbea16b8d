"""Compare two runners output by output, against the reference's own sensitivity to rounding."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import repeat

from normfold import providers
from normfold.errors import RunError
from normfold.inputs import files
from normfold.inputs.generate import Sample
from normfold.inputs.samples import Samples
from normfold.io import tensors
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.providers import HOME
from normfold.records import Comparison, Verdict
from normfold.runners.runtime import Placement
from normfold.verify import limits
from normfold.verify.measure import metrics
from normfold.verify.measure.excuses import Excuses
from normfold.verify.measure.figures import Figures
from normfold.verify.measure.formats import Format, Precision
from normfold.verify.measure.jitter import Jitter
from normfold.verify.measure.metrics import Gap
from normfold.verify.measure.padding import Padding
from normfold.verify.outcome import Outcome, verdict_on
from normfold.verify.pair.side import Models

_SHIPPED_SAMPLES = 2  # A runtime's fusions go wrong by shape, not by value, so few inputs will do.
_HEAVY = table.standard_ops(
    Trait.LINEAR | Trait.NORM | Trait.RECURRENT | Trait.ATTENTION, Trait.QUANTIZED
)


def fallback(placement: Placement, provider: str) -> str | None:
    """Why a run says nothing about the provider's device, if it does not."""
    on_device, others = placement.on_device, [*placement.on_cpu, *placement.behind]
    heavy_elsewhere, heavy_on_device = (_HEAVY.intersection(ops) for ops in (others, on_device))
    if others and (not on_device or (heavy_elsewhere and not heavy_on_device)):
        listed = ", ".join(sorted(heavy_elsewhere or set(others))[:5])
        place = providers.of(provider).behind if placement.behind else "the CPU"
        return f"the work ran on {place}, as {provider} has no kernel here for {listed}"
    return None


class OutputCheck:
    """One comparison of the whole models on some samples."""

    def __init__(self, models: Models, samples: Samples) -> None:
        self._models, self._all, self._samples = models, samples, samples.usual
        self._reference, self._coarse = models.reference, models.coarse
        self._provider, self._settings = models.new.provider, models.new.settings
        is_same = self._reference.provider in (self._provider, HOME) or models.is_exact
        self.least_limit = 0 if is_same else metrics.WHOLE_MODEL_ERROR
        if any(providers.of(name).is_half for name in (self._provider, self._reference.provider)):
            self.least_limit = limits.CLEARLY_MORE * limits.FLOAT16_ERROR
        self._expected = [sample.outputs for sample in samples.usual]
        self.paddings = [Padding(models, own.feeds, own.outputs) for own in samples.usual]
        for padding in self.paddings:
            padding.peers = self.paddings
        self._excuses = [Excuses(models.new, padding) for padding in self.paddings]
        self._jitter = Jitter(models, samples.usual, self._excuses)
        self.figures = Figures(models, samples.usual, self._excuses)
        self._outcome = Outcome(feeds=samples.usual[0].feeds)
        self._accepted: dict[str, float] = {}
        self.further: list[Feeds] = []  # The candidate's outputs.

    def run(self, *, ships_all: bool = False, further: Sequence[Sample] = ()) -> Outcome:
        """With the runtime's optimizer off, and then on as it is in production.

        The `further` samples only share the first session, which spares loading the model again.
        """
        outcome, stage = self._outcome, f"Comparing whole models on {self._provider}"
        scopes: dict[str, int | None] = {"output": None}
        if providers.of(self._provider).engine.can_switch_optimizer:
            scopes["shipped"] = None if ships_all else _SHIPPED_SAMPLES
        for step, (scope, count) in enumerate(scopes.items(), start=1):
            self._settings.progress(stage, step, 3)
            if not self._run_scope(scope, count, further):
                return outcome
        moved = Counter(outcome.placement.on_cpu) - Counter(self._all.placement.on_cpu)
        if moved and self._reference.provider == self._provider:
            listed = ", ".join(f"{count} {op}" for op, count in sorted(moved.items()))
            outcome.notes.append(f"These nodes moved from {self._provider} to the CPU: {listed}.")
        if detail := fallback(outcome.placement, self._provider):
            outcome.stop(self._provider, Verdict.INCONCLUSIVE, detail)
        if not any(map(self._varies, self._expected[0])):
            why = "the reference's outputs are constant, so agreement proves nothing; try --inputs"
            outcome.stop(self._provider, Verdict.INCONCLUSIVE, why)
        return outcome

    def failures(self, accepted: dict[str, float], known: list[Feeds]) -> Outcome:
        """Only what is clearly wrong, with the optimizer off. Errors up to `accepted` are not."""
        self._accepted, outcome = accepted, self._outcome
        if known:
            self._judge_scope("output", known)
        else:
            self._run_scope("output")
        if not outcome.candidate_fails:
            outcome.comparisons = [c for c in outcome.comparisons if c.verdict is Verdict.DIFFER]
        return outcome

    def widest_limits(self) -> dict[str, float]:
        """By all kinds of jitter, for outputs that will be compared without their model."""
        while self._jitter.measure_more():
            pass
        return {name: min(self._limit(name), 1) for name in self._expected[0]}

    def _run_scope(
        self, scope: str, count: int | None = None, further: Sequence[Sample] = ()
    ) -> bool:
        """Whether there is any point in going on."""
        outcome, is_shipped = self._outcome, scope == "shipped"
        try:
            with self._models.candidate.open(optimized=is_shipped) as running:
                actual = [running.run(sample.feeds) for sample in self._samples[:count]]
                if not is_shipped:
                    outcome.placement = running.placement()
                    with suppress(RunError):
                        self.further = [running.run(sample.feeds) for sample in further]
        except RunError as error:
            self._record_failure(error, is_shipped)
            return False
        self._judge_scope(scope, actual)
        return not outcome.has(Verdict.DIFFER)

    def _judge_scope(self, scope: str, actual: list[Feeds]) -> None:
        self.figures.actual[scope], outcome = actual, self._outcome
        exact = ({n: v for n, v in own.items() if n not in self._coarse} for own in self._expected)
        actual = list(map(Excuses.applied, self._excuses, exact, actual, repeat(outcome.notes)))
        for name in self._expected[0]:
            outcome.comparisons.append(self._compare(scope, name, actual))

    def _record_failure(self, error: RunError, is_shipped: bool) -> None:
        if is_shipped and self._reference_as_shipped is None:
            detail = f"neither model runs at the default optimization level: {error}"
            self._outcome.stop(self._provider, Verdict.INCONCLUSIVE, detail)
            return
        level = " at the default optimization level" if is_shipped else ""
        detail = f"the candidate does not run{level}: {error}"
        self._outcome.stop(self._provider, verdict_on(error), detail)
        self._outcome.candidate_fails = True

    @cached_property
    def _reference_as_shipped(self) -> list[Feeds] | None:
        try:
            return self._reference.run(self._all.feeds, optimized=True)
        except RunError:
            return None

    def _gaps(self, name: str, expected: list[Feeds], actual: list[Feeds]) -> list[Gap]:
        if name in self._coarse:
            return [self.figures.breakage(name, a[name], b[name]) for a, b in zip(expected, actual)]
        tolerance = self._settings.tolerance
        gaps = [metrics.gap(a[name], b[name], tolerance) for a, b in zip(expected, actual)]
        for gap, sample in zip(gaps, self._samples):
            gap.error /= self._reference.slack(sample.feeds)
        return gaps

    def _compare(self, scope: str, name: str, actual: list[Feeds]) -> Comparison:
        gaps = self._gaps(name, self._expected, actual)
        gap = metrics.widest(*gaps)
        result = self._judge(Comparison(scope, name, self._provider, Verdict.INCONCLUSIVE), gap)
        if result.verdict is Verdict.DIFFER and scope == "shipped" and name not in self._coarse:
            result = self._held_to_shipped_reference(result, actual)
        if result.verdict is Verdict.DIFFER and not self._outcome.has(Verdict.DIFFER):
            self._outcome.feeds = self._samples[gaps.index(gap)].feeds
            shown = f"with {files.described(self._outcome.feeds)}"
            result.detail = metrics.joined(result.detail, shown)
        return result

    def _judge(self, subject: Comparison, gap: Gap) -> Comparison:
        name, is_shipped = subject.name, subject.scope == "shipped"
        if any(tensors.has_nan(outputs[name]) for outputs in self._expected):
            doubt = "the reference gives NaN or infinity; try other --inputs"
            return metrics.judge(subject, gap, 0) if gap.problem else replace(subject, detail=doubt)
        if name in self._coarse:
            verdict = Verdict.DIFFER if gap.problem else Verdict.AGREE
            return replace(subject, verdict=verdict, detail=gap.problem)
        if self._settings.tolerance is not None:
            units = "in units of atol + rtol·|reference|"
            return metrics.judge(replace(subject, detail=units), gap, 1)
        if (recorded := self._reference.limit(name, shipped=is_shipped)) is not None:
            return metrics.judge(subject, gap, max(recorded, self.least_limit))
        if gap.error <= self._accepted.get(name, -1):
            return metrics.judge(subject, gap, self._accepted[name])
        held_to, jitter = self._standard(name)
        widest_limit = limits.CHAOS * (limits.JITTER_FACTOR if held_to.is_coarse else 1)
        while (not jitter.runs or self._limit(name) < gap.error) and jitter.measure_more():
            pass
        limit, moved = self._limit(name), jitter.by_output[name]
        if is_shipped and held_to.is_quantized:
            # The optimizer computes such layers in integers, which round to whole codes.
            limit = max(limit, limits.JITTER_FACTOR * Format.INT8.step)
        if not jitter.runs and not gap.problem:
            failure = f"the reference fails when its numbers move slightly: {jitter.failures[0]}"
            if gap.error > limit:
                return replace(subject, detail=failure)
            self._outcome.notes.append(f"The strictest limit was used, as {failure}.")
        is_nan = gap.problem and gap.worst is not None
        if (moved > limits.CHAOS or widest_limit < limit >= gap.error) and not is_nan:
            detail = (
                f"the reference moves by {moved:.2g} when its numbers move by one "
                "rounding step, so its outputs tell nothing; try realistic --inputs"
            )
            return replace(subject, detail=detail)
        return metrics.judge(subject, gap, min(limit, 1))

    def _limit(self, name: str) -> float:
        held_to, jitter = self._standard(name)
        own = limits.JITTER_FACTOR * max(jitter.by_output[name], held_to.epsilon)
        return max(own, self.least_limit)

    def _standard(self, name: str) -> tuple[Precision, Jitter]:
        """The finer model sets the limit, so that swapping two files changes nothing."""
        own, other = self._models.new.precisions[name], self._models.old.precisions[name]
        is_own = (own < other and other.is_coarse) or self._models.is_exact
        return (own, self._own_jitter) if is_own else (other, self._jitter)

    @cached_property
    def _own_jitter(self) -> Jitter:
        own = self._models.candidate
        return Jitter(replace(self._models, reference=own), self._all.of(own).usual, self._excuses)

    def drift(self, name: str) -> float:
        """How far the runtime's own optimizer moves an output of the reference."""
        own = self._reference_as_shipped or ()
        moved = list(map(Excuses.applied, self._excuses, self._expected, own))
        return metrics.widest(*self._gaps(name, self._expected, moved)).error

    def _held_to_shipped_reference(self, failed: Comparison, actual: list[Feeds]) -> Comparison:
        """The runtime's optimizer may change the reference just as it changes the candidate."""
        name, limit, own = failed.name, failed.limit or 0, self._reference_as_shipped
        if own is None or (drift := self.drift(name)) <= limit:
            return failed
        gap = metrics.widest(*self._gaps(name, own, actual))
        if gap.error > limit and not self._settings.tolerance:
            moved = self._jitter.as_shipped(name, own)
            limit = min(max(limit, limits.JITTER_FACTOR * moved), limits.CHAOS)
        changes = f"onnxruntime's own optimizer changes the reference's '{name}' by {drift:.2g}"
        if gap.error <= limit:
            note = f"{changes}; the candidate is held to the reference as that optimizer leaves it."
            self._outcome.notes.append(note)
            return metrics.judge(replace(failed, detail="", worst=None), gap, limit)
        if (failed.error or 0) <= limits.CLEARLY_MORE * drift:
            detail = f"{changes}, and the candidate's in another way"
            return replace(failed, verdict=Verdict.INCONCLUSIVE, detail=detail, worst=None)
        return failed

    def _varies(self, name: str) -> bool:
        """Whether an output does, from input to input or, failing that, within itself."""
        first, *others = (list(feeds.values()) for feeds in self._all.feeds)
        values = [outputs[name] for outputs in self._expected]
        arrays = [array for array in tensors.arrays_in(values) if array.size]
        is_flat = all((array == arrays[0].flat[0]).all() for array in arrays)
        if any(metrics.gap(first, other).error for other in others):
            return not is_flat and any(metrics.gap(values[0], value).error for value in values)
        return not is_flat or (bool(arrays) and arrays[0].size == 1)
