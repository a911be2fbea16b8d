"""The inputs on which two models are compared: the user's, or else made-up ones."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice

from normfold.errors import RunError
from normfold.inputs import files, generate_steps, state
from normfold.inputs.generate import SAMPLES, Generator, Sample
from normfold.inputs.sizes import Implied
from normfold.options import Feeds
from normfold.runners.model import ModelRunner
from normfold.runners.prepare import is_random
from normfold.runners.runner import Runner
from normfold.runners.runtime import Placement


@dataclass
class Samples:
    """Inputs that a model accepts, with its outputs."""

    usual: list[Sample]
    placement: Placement
    # For each extreme case, such as a single token, inputs to try until one is accepted.
    extremes: list[list[Feeds]] = field(default_factory=list)
    budget: int = 0  # Bytes that a run on one of those may take.
    generator: Generator | None = None  # Of more inputs like these, if they were made up.

    @property
    def feeds(self) -> list[Feeds]:
        return [sample.feeds for sample in self.usual]

    def of(self, runner: Runner, feeds: list[Feeds] | None = None) -> "Samples":
        """With the outputs of a fresh start, at which random ops draw as a candidate's do."""
        feeds = feeds or self.feeds
        return replace(self, usual=list(map(Sample, feeds, runner.run(feeds))))

    def taken_by(self, runner: Runner) -> "Samples":
        """Of another model. It may refuse sizes that were made up for its export, but not all."""
        with suppress(RunError):
            return self.of(runner)
        taken = []
        for feeds in self.feeds if self.generator else ():
            with suppress(RunError):
                runner.run([feeds])
                taken.append(feeds)
        return self.of(runner, taken)


def gather(runner: ModelRunner, implied: Implied, count: int | None = None) -> Samples:
    """Raises `RunError` if the model takes none. Without a `count`, all given inputs are used."""
    settings = runner.runtime.settings
    if settings.inputs is not None:
        given = list(islice(files.batches(settings.inputs, runner.model.proto), count))
        with runner.open() as running:
            usual = [Sample(feeds, running.run(feeds)) for feeds in given]
            found = Samples(usual, running.placement())
        # Whatever they hold, a state starts empty and grows long.
        if count is None and state.of(runner.model.proto, settings.state):
            with suppress(RunError):
                own = made_up(runner, implied, 1)
                found = replace(found, extremes=own.extremes, budget=own.budget)
        return found
    return made_up(runner, implied, count)


def made_up(runner: ModelRunner, implied: Implied, count: int | None = None) -> Samples:
    generator = generate_steps.generator(runner.model, runner.runtime.settings, implied)
    usual = generator.samples(runner, count or SAMPLES)
    found = Samples(usual, generator.placement, generator.extremes(), generator.budget, generator)
    # The attempts drew random numbers too.
    return found.of(runner) if count is None and is_random(runner.model.proto) else found
