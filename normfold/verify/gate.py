"""The gate: do two runners compute the same? Every command that judges ends here.

A layer differs if some input makes it err by more than its own number formats explain.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from normfold.errors import Crash, OutOfMemory, RunError
from normfold.inputs.episodes import Script
from normfold.inputs.generate import Sample
from normfold.inputs.samples import Samples, gather
from normfold.inputs.sizes import Implied
from normfold.options import Feeds
from normfold.records import Verdict
from normfold.runners.model import ModelRunner
from normfold.runners.prepare import is_random
from normfold.runners.runner import Runner
from normfold.runners.runtime import Placement
from normfold.verify import explain
from normfold.verify.inputs import unusual, witnesses
from normfold.verify.measure import demands, metrics, second_opinions
from normfold.verify.measure.demands import Demand
from normfold.verify.measure.layers import LayerCheck
from normfold.verify.measure.outputs import OutputCheck
from normfold.verify.measure.steps import StepCheck
from normfold.verify.outcome import Outcome
from normfold.verify.pair import interface
from normfold.verify.pair.side import Models


@dataclass(frozen=True)
class Rigour:
    """Whether the layers that differ are compared too, and coarser number formats are permitted."""

    layers: bool = True
    lossy: bool = False
    demands: Sequence[Demand] = ()
    has_twin: bool = False  # An export of the reference has shown the layers.
    script: Script | None = None  # Steps for the candidate to repeat.


def gate(reference: Runner, candidate: ModelRunner, implied: Implied, rigour: Rigour) -> Outcome:
    """Compare the interfaces, the outputs, the layers that differ, and the extreme sizes.

    A reference that is no ONNX model has only outputs to compare.
    """
    provider, model = candidate.provider, candidate.beside(reference)
    if model and (found := interface.differences(model.model.proto, candidate.model.proto)):
        return Outcome([interface.failure(detail, provider) for detail in found])
    candidate.runtime.settings.progress(f"Comparing whole models on {provider}", 0, 3)
    try:
        if model:
            samples = gather(model, implied)
        elif stored := reference.stored():
            samples = Samples([Sample(*pair) for pair in stored], Placement())
        else:  # Only a graph declares its inputs.
            samples = gather(candidate, implied).taken_by(reference)
    except RunError as error:
        return unrunnable(provider, error)
    models = Models(reference, candidate, samples.feeds[0], has_twin=rigour.has_twin)
    outcome = _Gate(models, samples, rigour).run(implied)
    if samples.generator is not None:
        explain.blame_made_up_inputs(outcome)
    return outcome


def unrunnable(provider: str, error: RunError) -> Outcome:
    has_advice = isinstance(error, Crash | OutOfMemory)
    hint = "" if has_advice else "; try --inputs, --shape or --custom-ops"
    detail = f"the reference does not run: {error}{hint}"
    return Outcome().stop(provider, Verdict.INCONCLUSIVE, detail)


class _Gate:
    """One comparison, of two runners that have the same interface."""

    def __init__(self, models: Models, samples: Samples, rigour: Rigour) -> None:
        self._tolerance = models.new.settings.tolerance
        if rigour.lossy and not self._tolerance:
            models.coarse = models.old.coarse_outputs() | models.new.coarse_outputs()
        if models.coarse or self._tolerance:  # Neither is meant for a recording's hardest inputs.
            usual = [own for own in samples.usual if models.reference.is_usual(own.feeds)]
            samples = replace(samples, usual=usual)
        self._models, self._samples, self._rigour = models, samples, rigour
        self._outputs = OutputCheck(models, samples)
        self._accepted: dict[str, float] = {}

    @property
    def _is_converted(self) -> bool:
        old, new = (set().union(*side.formats) for side in (self._models.old, self._models.new))
        return new != (old if self._models.has_graph else set())

    def run(self, implied: Implied) -> Outcome:
        models, rigour, figures = self._models, self._rigour, self._outputs.figures
        extremes = unusual.extreme_sizes(models.reference, self._samples)
        ships_all = bool(models.coarse or rigour.demands)
        outcome = self._outputs.run(ships_all=ships_all, further=extremes)
        if not figures.actual:
            return outcome
        self._accepted = {c.name: c.limit or 0 for c in outcome.comparisons if c.scope == "output"}
        if models.has_graph:
            outcome = second_opinions.sharpened(outcome, models, self._samples)
            if rigour.layers:
                self._add_layers(outcome, implied)
        if not outcome.has(Verdict.DIFFER):
            # Many models mean nothing at such sizes, so only what is clearly wrong counts.
            outcome.add(self._failures(extremes, self._outputs.further))
        stepped = {}
        if rigour.script:
            steps = StepCheck(models, rigour.script, self._outputs.least_limit)
            outcome.add(steps.run())
            stepped = steps.fidelity
        if rigour.lossy or (rigour.layers and outcome.has(Verdict.DIFFER) and self._is_converted):
            demands.judge(outcome, models, figures, rigour.demands, stepped)
        return outcome

    def _add_layers(self, outcome: Outcome, implied: Implied) -> None:
        models, differs = self._models, outcome.has(Verdict.DIFFER)
        is_coarse = self._rigour.lossy and any(models.old.formats + models.new.formats)
        is_lossy = is_coarse or (bool(self._tolerance) and self._is_converted)
        if differs and self._is_converted and not is_lossy:
            return  # The formats say more than the first layer that has them.
        feeds = outcome.feeds or self._samples.feeds[0]
        if models.coarse and not differs:
            feeds = outcome.feeds = self._outputs.figures.worst_input()
        layers = LayerCheck(models, self._outputs.paddings, is_lossy, self._rigour.lossy)
        found, findings = layers.run(feeds)
        if differs and found.agrees and models.old.provider != models.new.provider:
            every, _ = layers.run(feeds, doubts_twins=True)
            found = every if every.has(Verdict.DIFFER) else found
        if found.feeds and not differs:  # Of a probe, what is an input of the whole model.
            outcome.feeds = {name: found.feeds.get(name, value) for name, value in feeds.items()}
        outcome.put_first(found)

        def judge(sample: Sample) -> Outcome:
            seen = self._failures([sample], [])
            seen.put_first(layers.aimed(sample.feeds, differs=seen.has(Verdict.DIFFER)))
            return seen

        if not outcome.has(Verdict.DIFFER) and not outcome.candidate_fails:
            unprobed = [item for finding in findings for item in finding.unprobed]
            read = {name for finding in findings for name in finding.read_inputs}
            outcome.add(witnesses.Search(models, self._samples, implied, judge).run(unprobed, read))

    def _failures(self, further: list[Sample], known: list[Feeds]) -> Outcome:
        """What is clearly wrong with the outputs on these samples, which may be `known`."""
        models, samples = self._models, Samples(further, self._samples.placement)
        if not further:
            return Outcome()
        if models.has_graph and is_random(models.old.model.proto):
            samples, known = samples.of(models.reference), []
        found = OutputCheck(models, samples).failures(self._accepted, known)
        if found.comparisons and found.feeds and not found.candidate_fails:
            cause, item = models.new.overflow(found.feeds), found.comparisons[0]
            item.detail = metrics.joined(cause and f"the candidate {cause}", item.detail)
        return found
