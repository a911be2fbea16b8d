"""The outputs at the ends of what a model accepts: one row, one token, a long text."""

from contextlib import ExitStack

from normfold.errors import Crash, RunError
from normfold.inputs.generate import Sample
from normfold.inputs.samples import Samples
from normfold.io import tensors
from normfold.runners.model import ModelRunner
from normfold.runners.prepare import is_random
from normfold.runners.runner import Runner
from normfold.verify.measure.outputs import OutputCheck
from normfold.verify.outcome import Outcome


def check(reference: Runner, candidate: ModelRunner, samples: Samples, usual: Outcome) -> Outcome:
    """Many models mean nothing at such sizes, so only a mismatch or a failed candidate counts."""
    if not (found := accepted(reference, samples)):
        return Outcome()
    return failures(reference, candidate, Samples(found, samples.placement), usual)


def failures(
    reference: Runner, candidate: ModelRunner, samples: Samples, usual: Outcome
) -> Outcome:
    """What is clearly wrong on these further samples."""
    chosen = samples.usual
    if isinstance(reference, ModelRunner) and is_random(reference.model.proto):
        # As the candidate gets them, so that both draw alike.
        feeds = [sample.feeds for sample in chosen]
        chosen = list(map(Sample, feeds, reference.run(feeds)))
    limits = {item.name: item.limit or 0 for item in usual.comparisons if item.scope == "output"}
    found = OutputCheck(reference, candidate, Samples(chosen, samples.placement)).failures(limits)
    found.notes.clear()
    return found


def accepted(reference: Runner, samples: Samples) -> list[Sample]:
    found, running = [], None
    with ExitStack() as stack:
        for choices in samples.extremes:
            for feeds in choices:
                try:
                    running = running or stack.enter_context(reference.open(budget=samples.budget))
                    outputs = running.run(feeds)
                except RunError as error:  # It does not take these sizes.
                    running = None if isinstance(error, Crash) else running
                    continue
                if not tensors.has_nan(list(outputs.values())):
                    found.append(Sample(feeds, outputs))
                    break
    return found
