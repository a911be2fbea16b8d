"""The gate: do two runners compute the same? Every command that judges ends here.

A layer differs if some input makes it err by more than its own number formats explain.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from normfold.errors import Crash, OutOfMemory, RunError
from normfold.inputs.generate import Sample
from normfold.inputs.samples import Samples, gather
from normfold.inputs.sizes import Implied
from normfold.records import Comparison, Verdict
from normfold.runners.model import ModelRunner
from normfold.runners.prepare import is_random
from normfold.runners.runner import Runner
from normfold.runners.runtime import Placement
from normfold.verify import explain, limits
from normfold.verify.inputs import extreme_sizes, witnesses
from normfold.verify.measure import demands, metrics
from normfold.verify.measure.demands import Demand
from normfold.verify.measure.formats import Format
from normfold.verify.measure.layers import LayerCheck
from normfold.verify.measure.outputs import OutputCheck
from normfold.verify.measure.second_opinions import SecondOpinions
from normfold.verify.outcome import Outcome
from normfold.verify.pair import interface
from normfold.verify.pair.side import Side


@dataclass(frozen=True)
class Rigour:
    """Whether the layers that differ are compared too, and coarser number formats are permitted."""

    layers: bool = True
    lossy: bool = False
    demands: Sequence[Demand] = ()


def gate(reference: Runner, candidate: ModelRunner, implied: Implied, rigour: Rigour) -> Outcome:
    """Compare the interfaces, the outputs, the layers that differ, and the extreme sizes.

    A reference that is no ONNX model has only outputs to compare.
    """
    provider, model = candidate.provider, candidate.beside(reference)
    if model and (found := interface.differences(model.model.proto, candidate.model.proto)):
        return Outcome([interface.failure(detail, provider) for detail in found])
    candidate.runtime.settings.progress(f"Comparing whole models on {provider}", 0, 3)
    try:
        samples = (
            gather(model, implied)
            if model
            else _samples_without_a_graph(reference, candidate, implied)
        )
    except RunError as error:
        return unrunnable(provider, error)
    outcome = _Gate(reference, candidate, samples, rigour).run(implied)
    explain.add_causes(outcome, is_made_up=samples.generator is not None)
    return outcome


def unrunnable(provider: str, error: RunError) -> Outcome:
    has_advice = isinstance(error, Crash | OutOfMemory)
    hint = "" if has_advice else "; try --inputs, --shape or --custom-ops"
    detail = f"the reference does not run: {error}{hint}"
    return Outcome().stop(provider, Verdict.INCONCLUSIVE, detail)


def _samples_without_a_graph(
    reference: Runner, candidate: ModelRunner, implied: Implied
) -> Samples:
    if stored := reference.stored():
        return Samples([Sample(*pair) for pair in stored], Placement())
    samples = gather(candidate, implied)  # Only a graph declares its inputs.
    return replace(samples, usual=list(map(Sample, samples.feeds, reference.run(samples.feeds))))


class _Gate:
    """One comparison, of two runners that have the same interface."""

    def __init__(
        self, reference: Runner, candidate: ModelRunner, samples: Samples, rigour: Rigour
    ) -> None:
        self._reference, self._candidate, self._samples = reference, candidate, samples
        self._model, self._rigour = candidate.beside(reference), rigour
        self._provider, self._tolerance = candidate.provider, candidate.runtime.settings.tolerance
        permitted = self._flows if rigour.lossy and not self._tolerance else []
        self._coarse = {name for flow in permitted for name in flow.coarse_outputs()}
        if self._coarse or self._tolerance:  # Neither is meant for a recording's hardest inputs.
            usual = [sample for sample in samples.usual if reference.is_usual(sample.feeds)]
            self._samples = samples = replace(samples, usual=usual)
        self._outputs = OutputCheck(reference, candidate, samples, self._coarse)
        self._accepted: dict[str, float] = {}

    @cached_property
    def _flows(self) -> list[Side]:
        """The candidate's, and the reference's if it has a graph."""
        sides = filter(None, (self._candidate, self._model))
        return [Side(side, self._samples.feeds[0]) for side in sides]

    @cached_property
    def _formats(self) -> list[set[Format]]:
        return [set[Format]().union(*flow.formats) for flow in self._flows]

    @property
    def _is_converted(self) -> bool:
        return self._formats[0] != (self._formats[1] if self._model else set())

    def run(self, implied: Implied) -> Outcome:
        rigour, figures = self._rigour, self._outputs.figures
        outcome = self._outputs.run(ships_all=bool(self._coarse or rigour.demands))
        if not figures.actual:
            return outcome
        self._accepted = {c.name: c.limit or 0 for c in outcome.comparisons if c.scope == "output"}
        if self._model:
            opinions = SecondOpinions(self._model, self._candidate, self._samples, self._coarse)
            outcome = opinions.sharpened(outcome)
            if rigour.layers:
                self._add_layers(outcome, self._model, implied)
        if not outcome.has(Verdict.DIFFER):
            # Many models mean nothing at such sizes, so only what is clearly wrong counts.
            outcome.add(self._failures(extreme_sizes.accepted(self._reference, self._samples)))
        if rigour.lossy or (rigour.layers and outcome.has(Verdict.DIFFER) and self._is_converted):
            self._add_figures(outcome)
        return outcome

    def _add_layers(self, outcome: Outcome, model: ModelRunner, implied: Implied) -> None:
        is_permitted, differs = self._rigour.lossy, outcome.has(Verdict.DIFFER)
        is_lossy = (
            any(self._formats) if is_permitted else self._is_converted and bool(self._tolerance)
        )
        if differs and self._is_converted and not is_lossy:
            return  # The formats say more than the first layer that has them.
        feeds = outcome.feeds or self._samples.feeds[0]
        if self._coarse and not differs:
            feeds = outcome.feeds = self._outputs.figures.worst_input()
        layers = LayerCheck((model, self._candidate), is_lossy, is_permitted)
        found = layers.run(feeds, self._samples.feeds)
        if differs and found.agrees and model.provider != self._provider:
            every = layers.run(feeds, self._samples.feeds, doubts_twins=True)
            found = every if every.has(Verdict.DIFFER) else found
        if found.feeds and not differs:  # Of a probe, what is an input of the whole model.
            outcome.feeds = {name: found.feeds.get(name, value) for name, value in feeds.items()}
        outcome.put_first(found)

        def judge(sample: Sample) -> Outcome:
            seen = self._failures([sample])
            seen.put_first(layers.aimed(sample.feeds))
            return seen

        if not outcome.has(Verdict.DIFFER) and not outcome.candidate_fails:
            search = witnesses.Search((model, self._candidate), self._samples, implied, judge)
            outcome.add(search.run(layers.unprobed, layers.read_inputs))

    def _failures(self, further: list[Sample]) -> Outcome:
        """What is clearly wrong with the outputs on these samples."""
        if not further:
            return Outcome()
        if self._model and is_random(self._model.model.proto):
            # As the candidate gets them, so that both draw alike.
            feeds = [sample.feeds for sample in further]
            further = list(map(Sample, feeds, self._reference.run(feeds)))
        samples = Samples(further, self._samples.placement)
        found = OutputCheck(self._reference, self._candidate, samples, self._coarse).failures(
            self._accepted
        )
        for item in found.comparisons[:1] if found.feeds and not found.candidate_fails else ():
            cause = self._flows[0].overflow(found.feeds or {})
            item.detail = metrics.joined(f"the candidate {cause}" if cause else "", item.detail)
        return found

    def _add_figures(self, outcome: Outcome) -> None:
        figures, asked = self._outputs.figures, self._rigour.demands
        by_scope = {scope: figures.of(scope) for scope in figures.actual}
        outcome.fidelity = by_scope["output"]
        described = {
            (scope, i.output): i.describe() for scope, own in by_scope.items() for i in own
        }
        for item in outcome.comparisons:
            if item.is_of_an_output and item.name in self._coarse and item.verdict is Verdict.AGREE:
                item.detail = described.get((item.scope, item.name), "")
        if self._coarse:
            outcome.notes += explain.optimizer_costs(outcome.fidelity, by_scope.get("shipped", []))
        missed = [
            item for scope, own in by_scope.items() for item in demands.unmet(asked, scope, own)
        ]
        doubts = self._doubts(outcome) if outcome.agrees else ()
        outcome.comparisons += explain.spread_out(outcome, [*missed, *doubts])

    def _doubts(self, outcome: Outcome) -> Iterator[Comparison]:
        """About lossy outputs of which nothing has shown that they are sound."""
        for item in (item for item in outcome.fidelity if item.output in self._coarse):
            if self._model is None and not self._rigour.demands:
                detail = (
                    "this reference has no layers, and outputs alone do not tell a healthy "
                    "conversion from a broken one; give --min-snr, --min-cosine or --min-top1"
                )
            elif self._model and self._outputs.figures.holds_measurements(item.output):
                is_lost = item.snr is not None and item.snr < limits.HOPELESS_DB
                detail = f"it has only {item.describe()}" * is_lost
            else:
                detail = ""
            if detail:
                yield Comparison(
                    "output", item.output, self._provider, Verdict.INCONCLUSIVE, detail=detail
                )
