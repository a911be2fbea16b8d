"""Faint, loud and long inputs for a recording.

A later check has no graph in which to find a changed ε or a lost cap, so the inputs must show them.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from normfold.errors import RunError
from normfold.inputs.generate import Generator
from normfold.inputs.samples import Samples
from normfold.io import tensors
from normfold.options import Feeds
from normfold.runners.model import ModelRunner
from normfold.verify.inputs import unusual

_FAINT = 1e-3  # A variance of 1e-6, so that any usual ε is a large part of the divisor.
_LOUD = (100, 10)  # Far past caps such as ReLU6's; the second for models that overflow.
_MAX_LONG_BYTES = 16 << 20  # Of inputs and outputs. It holds 4096 tokens of 768 channels.


def at_extreme_sizes(runner: ModelRunner, usual: Samples) -> list[Feeds]:
    """Less the caches that are too large to store."""
    cases = [[own for own in case if _bytes(own) <= _MAX_LONG_BYTES / 2] for case in usual.extremes]
    return [
        sample.feeds for sample in unusual.extreme_sizes(runner, replace(usual, extremes=cases))
    ]


def _bytes(values: Feeds) -> int:
    return sum(array.nbytes for array in tensors.arrays_in(list(values.values())))


def accepted(runner: ModelRunner, usual: Samples) -> Iterator[tuple[str, Feeds]]:
    """By kind, those for which the model gives numbers. None, if the user gave the inputs."""
    if (generator := usual.generator) is None:
        return
    for kind, scales in (("faint", [_FAINT]), ("loud", _LOUD)):
        choices = [feeds for scale in scales for feeds in generator.scaled(scale)]
        cases = Samples([], usual.placement, [choices], usual.budget)
        for sample in unusual.extreme_sizes(runner, cases):
            yield kind, sample.feeds
    if longest := _longest(runner, generator):
        yield "long", longest


def _longest(runner: ModelRunner, generator: Generator) -> Feeds | None:
    """From short to long, so that no run takes far more time or memory than one that worked."""
    longest = None
    with suppress(RunError), runner.open(budget=generator.budget) as running:
        for feeds in generator.ever_longer():
            outputs = running.run(feeds)
            is_large = _bytes(feeds) + _bytes(outputs) > _MAX_LONG_BYTES
            if is_large or tensors.has_nan(list(outputs.values())):
                break
            longest = feeds
    return longest
