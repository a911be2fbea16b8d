"""The gate: do two runners compute the same? Every command that judges ends here."""

from dataclasses import dataclass, replace

from normfold.errors import Crash, OutOfMemory, RunError
from normfold.inputs.generate import Sample
from normfold.inputs.samples import Samples, gather
from normfold.inputs.sizes import Implied
from normfold.records import Verdict
from normfold.runners.model import ModelRunner
from normfold.runners.recorded import RecordedRunner
from normfold.runners.runner import Runner
from normfold.runners.runtime import Placement
from normfold.verify.inputs import extreme_sizes, witnesses
from normfold.verify.lossy.check import Demands, LossyCheck
from normfold.verify.measure import formats
from normfold.verify.measure.layers import LayerCheck
from normfold.verify.measure.outputs import OutputCheck
from normfold.verify.measure.second_opinions import sharpened
from normfold.verify.outcome import Outcome
from normfold.verify.pair import interface


@dataclass(frozen=True)
class Rigour:
    """Whether the layers that differ are compared too; and the demands, if loss is allowed."""

    layers: bool = True
    lossy: Demands | None = None


def gate(reference: Runner, candidate: ModelRunner, implied: Implied, rigour: Rigour) -> Outcome:
    """Compare the interfaces, the outputs, the layers that differ, and the extreme sizes.

    A reference that is no ONNX model has only outputs to compare.
    """
    provider, settings = candidate.provider, candidate.runtime.settings
    if isinstance(reference, ModelRunner):
        differences = interface.differences(reference.model.proto, candidate.model.proto)
        if differences:
            return Outcome([interface.failure(detail, provider) for detail in differences])
    settings.progress(f"Comparing whole models on {provider}", 0, 3)
    try:
        samples = _samples(reference, candidate, implied)
    except RunError as error:
        return unrunnable(provider, error)
    if rigour.lossy is not None:
        return LossyCheck(reference, candidate, samples).run(rigour.lossy, implied)
    outcome = plain = OutputCheck(reference, candidate, samples).run()
    if outcome.comparisons[0].scope != "output":
        return outcome
    if isinstance(reference, ModelRunner):
        outcome = _Graphs(reference, candidate, samples, implied, plain).run(rigour.layers)
    if not outcome.has(Verdict.DIFFER):
        outcome.add(extreme_sizes.check(reference, candidate, samples, plain))
    if rigour.layers and outcome.has(Verdict.DIFFER) and _is_converted(reference, candidate):
        outcome.fidelity = LossyCheck(reference, candidate, samples).outputs(Demands()).fidelity
    return outcome


def unrunnable(provider: str, error: RunError) -> Outcome:
    has_advice = isinstance(error, Crash | OutOfMemory)
    hint = "" if has_advice else "; try --inputs, --shape or --custom-ops"
    detail = f"the reference does not run: {error}{hint}"
    return Outcome().stop(provider, Verdict.INCONCLUSIVE, detail)


def _is_converted(reference: Runner, candidate: ModelRunner) -> bool:
    old = formats.of_model(reference.model) if isinstance(reference, ModelRunner) else set()
    return old != formats.of_model(candidate.model)


@dataclass
class _Graphs:
    """What can be checked beyond the `plain` outputs where both sides are ONNX models."""

    reference: ModelRunner
    candidate: ModelRunner
    samples: Samples
    implied: Implied
    plain: Outcome

    def run(self, layers: bool) -> Outcome:
        outcome = sharpened(self.reference, self.candidate, self.samples, self.plain)
        if layers and outcome.feeds is not None:
            self._add_layers(outcome)
        return outcome

    def _add_layers(self, outcome: Outcome) -> None:
        reference, candidate, feeds = self.reference, self.candidate, outcome.feeds or {}
        tolerance, differs = candidate.runtime.settings.tolerance, outcome.has(Verdict.DIFFER)
        if (differs or tolerance) and _is_converted(reference, candidate):
            if tolerance:  # Its tensors can be paired only step by step.
                lossy = LossyCheck(reference, candidate, self.samples)
                outcome.put_first(lossy.layers(feeds, tolerance=tolerance))
                if not outcome.has(Verdict.DIFFER):
                    outcome.add(lossy.witnesses(reference, self.implied))
            return
        layers = LayerCheck(reference, candidate, feeds)
        found = layers.run()
        if differs and found.agrees and reference.provider != candidate.provider:
            lossy = LossyCheck(reference, candidate, self.samples)
            every = lossy.layers(feeds, tolerance=tolerance, every_node=True)
            found.comparisons += [c for c in every.comparisons if c.verdict is Verdict.DIFFER]
        if found.feeds and not differs:  # Of a probe, what is an input of the whole model.
            outcome.feeds = {name: found.feeds.get(name, value) for name, value in feeds.items()}
        outcome.put_first(found)
        outcome.layer_feeds = found.feeds
        if not outcome.has(Verdict.DIFFER) and not outcome.candidate_fails:
            search = witnesses.Search(
                (reference, candidate), self.samples, self.implied, self._judge
            )
            outcome.add(search.run(layers.unprobed, layers.read_inputs))

    def _judge(self, sample: Sample) -> Outcome:
        samples = replace(self.samples, usual=[sample])
        seen = extreme_sizes.failures(self.reference, self.candidate, samples, self.plain)
        seen.put_first(
            LayerCheck(self.reference, self.candidate, sample.feeds, only_aimed=True).run()
        )
        return seen


def _samples(reference: Runner, candidate: ModelRunner, implied: Implied) -> Samples:
    if isinstance(reference, ModelRunner):
        return gather(reference, implied)
    if isinstance(reference, RecordedRunner):
        return Samples([Sample(*pair) for pair in reference.sets], Placement())
    samples = gather(candidate, implied)  # Only a graph declares its inputs.
    return replace(samples, usual=list(map(Sample, samples.feeds, reference.run(samples.feeds))))
