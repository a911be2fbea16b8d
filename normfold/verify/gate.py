"""The gate: do two runners compute the same? Every command that judges ends here."""

from dataclasses import replace

from normfold.errors import Crash, OutOfMemory, RunError
from normfold.inputs.generate import Sample
from normfold.inputs.samples import Samples, gather
from normfold.inputs.sizes import Implied
from normfold.records import Comparison, Verdict
from normfold.runners.model import ModelRunner
from normfold.runners.runner import Runner
from normfold.verify import extreme_sizes, interface
from normfold.verify.layers import witnesses
from normfold.verify.layers.alone import LayerCheck
from normfold.verify.outcome import Outcome
from normfold.verify.outputs import OutputCheck
from normfold.verify.second_opinions import sharpened


def gate(reference: Runner, candidate: ModelRunner, implied: Implied, *, layers: bool) -> Outcome:
    """Compare the interfaces, the outputs, the `layers` that differ, and the extreme sizes.

    A reference that is no ONNX model has only outputs to compare.
    """
    provider, settings = candidate.provider, candidate.runtime.settings
    if isinstance(reference, ModelRunner):
        differences = interface.differences(reference.model.proto, candidate.model.proto)
        subject = Comparison("model", "the interface", provider, Verdict.DIFFER)
        if differences:
            return Outcome([replace(subject, detail=detail) for detail in differences])
    settings.progress(f"Comparing whole models on {provider}", 0, 3)
    try:
        samples = _samples(reference, candidate, implied)
    except RunError as error:
        has_advice = isinstance(error, Crash | OutOfMemory)
        hint = "" if has_advice else "; try --inputs, --shape or --custom-ops"
        detail = f"the reference does not run: {error}{hint}"
        return Outcome().stop(provider, Verdict.INCONCLUSIVE, detail)
    plain = OutputCheck(reference, candidate, samples).run()
    if not isinstance(reference, ModelRunner) or plain.comparisons[0].scope != "output":
        return plain
    outcome = sharpened(reference, candidate, samples, plain)
    if layers and outcome.feeds is not None:
        _add_layers(outcome, reference, candidate, samples, implied, plain)
    if not outcome.has(Verdict.DIFFER):
        outcome.add(extreme_sizes.check(reference, candidate, samples, plain))
    return outcome


def _add_layers(
    outcome: Outcome,
    reference: ModelRunner,
    candidate: ModelRunner,
    samples: Samples,
    implied: Implied,
    plain: Outcome,
) -> None:
    def judge(sample: Sample) -> Outcome:
        seen = extreme_sizes.failures(reference, candidate, replace(samples, usual=[sample]), plain)
        alone = LayerCheck(reference, candidate, sample.feeds, only_aimed=True).run()
        return replace(seen, comparisons=[*alone.comparisons, *seen.comparisons])

    feeds = outcome.feeds or {}
    layers = LayerCheck(reference, candidate, feeds)
    found = layers.run()
    if found.feeds and not outcome.has(Verdict.DIFFER):  # A probe of the model's own inputs.
        outcome.feeds = {name: found.feeds.get(name, value) for name, value in feeds.items()}
    outcome.comparisons = [*found.comparisons, *outcome.comparisons]
    outcome.layer_feeds = found.feeds
    if not outcome.has(Verdict.DIFFER) and not outcome.candidate_fails:
        search = witnesses.Search((reference, candidate), samples, implied, judge)
        outcome.add(search.run(layers.unprobed, layers.read_inputs))


def _samples(reference: Runner, candidate: ModelRunner, implied: Implied) -> Samples:
    if isinstance(reference, ModelRunner):
        return gather(reference, implied)
    samples = gather(candidate, implied)  # Only a graph declares its inputs.
    return replace(samples, usual=list(map(Sample, samples.feeds, reference.run(samples.feeds))))
