"""Let a reference run for some steps, and note what it was fed and what it gave."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from normfold.errors import Crash, OutOfMemory, RunError
from normfold.inputs.generate import Sample
from normfold.inputs.prompts import Tokenizer
from normfold.inputs.stepping import Stepping
from normfold.io.tensors import Array
from normfold.options import Feeds
from normfold.progress import Progress, track
from normfold.runners.runner import Runner, Stepper

Episode: TypeAlias = list[Sample]
"""Only the feeds of the first step hold a state. Of logits, only the last position's are kept."""


@dataclass
class Script:
    """What a candidate is to repeat. Recorded `limits` stand for a reference that cannot be run."""

    stepping: Stepping
    episodes: list[Episode] = field(default_factory=list)
    tokenizer: Tokenizer | None = None
    limits: dict[str, float] = field(default_factory=dict)
    midway: Feeds | None = None  # Of a later step, with its state.
    notes: list[str] = field(default_factory=list)

    @property
    def logits(self) -> str | None:
        return self.stepping.logits_in(self.episodes[0][0].outputs)

    def step(self, stepper: Stepper, feeds: Feeds, lane: int = 0) -> Feeds:
        outputs = stepper.step(feeds, lane)
        if (name := self.stepping.logits_in(outputs)) and outputs[name].ndim == 3:
            outputs[name] = outputs[name][:, -1:].copy()
        return outputs

    def with_tokens(self, feeds: Feeds, logits: Array) -> Feeds:
        """The feeds of the next step, in which a language model reads its own best guess."""
        like = feeds[self.stepping.tokens]
        ids = best(logits).reshape(-1, *[1] * (like.ndim - 1)).astype(like.dtype)
        return self.stepping.after(feeds, {self.stepping.tokens: ids})


def best(logits: Array) -> Array:
    """One token for each request."""
    return np.asarray(logits.argmax(-1).reshape(-1))


def run(
    script: Script,
    reference: Runner,
    starts: Sequence[Feeds],
    count: int,
    stream: Callable[[int], Feeds],
    progress: Progress,
) -> None:
    """`stream` has the new inputs of each step, for all but language models.

    Raises `RunError` unless each start runs for two steps.
    """
    with reference.stepper(script.stepping.state.links) as stepper:
        for start in track(starts, "Stepping the reference", progress):
            script.episodes.append(episode := Episode())
            try:
                episode += _steps(script, stepper, start, count, stream)
            except RunError as error:
                if len(episode) < 2 or isinstance(error, Crash | OutOfMemory):
                    raise
                script.notes.append(f"The reference stops after {len(episode)} steps: {error}.")


def _steps(
    script: Script, stepper: Stepper, feeds: Feeds, count: int, stream: Callable[[int], Feeds]
) -> Iterator[Sample]:
    for number in range(count):
        is_midway = number and number == count // 2 and not script.midway
        whole = feeds | stepper.state() if is_midway else None
        outputs = script.step(stepper, feeds)
        script.midway = script.midway or whole
        yield Sample(feeds, outputs)
        if logits := script.stepping.logits_in(outputs):
            feeds = script.with_tokens(feeds, outputs[logits])
        else:
            feeds = script.stepping.after(feeds, stream(number + 1))
