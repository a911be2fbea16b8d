"""A runner that only repeats outputs that were stored."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from normfold.options import Feeds
from normfold.runners.runner import Runner, Running
from normfold.runners.runtime import Placement


class Limits(NamedTuple):
    """For one output: with onnxruntime's optimizer off, and at its default level."""

    plain: float
    shipped: float


class Extra(NamedTuple):
    """Marks a faint, loud or long set, for which all limits are `widening` times as wide."""

    kind: str
    widening: float


@dataclass
class RecordedRunner(Runner):
    """`sets` holds inputs with their outputs. It answers only to those very inputs."""

    sets: list[tuple[Feeds, Feeds]]
    limits: dict[str, Limits]
    provider: str  # Where they were recorded, if that is just where the candidate runs.
    extras: dict[int, Extra] = field(default_factory=dict)  # By their place in `sets`.

    def stored(self) -> list[tuple[Feeds, Feeds]]:
        return self.sets

    def limit(self, output: str, *, shipped: bool) -> float | None:
        found = self.limits.get(output)
        return found and (found.shipped if shipped else found.plain)

    def slack(self, feeds: Feeds) -> float:
        extra = self._extra(feeds)
        return extra.widening if extra else 1.0

    def is_usual(self, feeds: Feeds) -> bool:
        return self._extra(feeds) is None

    def _extra(self, feeds: Feeds) -> Extra | None:
        return next((e for place, e in self.extras.items() if self.sets[place][0] is feeds), None)

    def open(self, *, optimized: bool = False, budget: int = 0) -> AbstractContextManager[Running]:
        return nullcontext(_Replay(self.sets))

    def variants(self, rng: np.random.Generator) -> Iterator[Runner]:
        return iter(())


@dataclass
class _Replay:
    """Looks inputs up as a session would run them."""

    sets: list[tuple[Feeds, Feeds]]

    def placement(self) -> Placement:
        return Placement()

    def run(self, feeds: Feeds) -> Feeds:
        return next(outputs for inputs, outputs in self.sets if inputs is feeds)
