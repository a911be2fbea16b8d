"""Inputs at the ends of what a model accepts: one row, one token, a long text."""

from contextlib import ExitStack

from normfold.errors import Crash, RunError
from normfold.inputs.generate import Sample
from normfold.inputs.samples import Samples
from normfold.io import tensors
from normfold.runners.runner import Runner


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
