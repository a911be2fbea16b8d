"""One side of a comparison: something that turns inputs into outputs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Protocol

import numpy as np

from normfold.io.stored_model import StoredModel
from normfold.io.tensors import Array
from normfold.options import Feeds
from normfold.runners.child.carrying import Carrier
from normfold.runners.runtime import Placement


class Running(Protocol):
    """A runner that is ready to take one input after another."""

    def placement(self) -> Placement: ...

    def run(self, feeds: Feeds) -> Feeds: ...


class Stepper(Protocol):
    """A runner that carries its own state, as a `Carrier` does."""

    def step(self, feeds: Feeds, lane: int = 0) -> Feeds: ...

    def state(self) -> Feeds: ...


class Call(NamedTuple):
    """One call of a submodule. `arguments` and `result` tell tensors apart, and hold no values."""

    name: str
    kind: str
    arguments: set[int]
    result: int
    size: int
    sample: Array

    def holds(self, other: "Call") -> bool:
        return other.name.startswith(f"{self.name}.")


class Runner(ABC):
    """Whatever fails in a runner raises `RunError`."""

    provider: str
    notes: Sequence[str] = ()
    unjudged: Sequence[str] = ()  # The candidate's outputs for which it has no value.

    def graph(self) -> StoredModel | None:
        """The model, if its layers can be run alone."""
        return None

    def stored(self) -> list[tuple[Feeds, Feeds]]:
        """Inputs with their outputs, if it answers only to those."""
        return []

    def calls(self, feeds: Feeds) -> list[Call]:
        """Those of its submodules, if it has any."""
        return []

    def limit(self, output: str, *, shipped: bool) -> float | None:
        """The limit that comes with an output, if one does."""
        return None

    def slack(self, feeds: Feeds) -> float:
        """The factor by which those limits are wider for one input."""
        return 1.0

    def is_usual(self, feeds: Feeds) -> bool:
        """False for an input that is far from real ones on purpose, such as a very faint one."""
        return True

    @abstractmethod
    def open(self, *, optimized: bool = False, budget: int = 0) -> AbstractContextManager[Running]:
        """With the runtime's optimizer on or off. A `budget` limits the bytes of one run."""

    @abstractmethod
    def variants(self, rng: np.random.Generator) -> Iterator["Runner"]:
        """Runners that differ from this one by rounding alone, cheapest first."""

    @contextmanager
    def stepper(self, links: dict[str, str]) -> Iterator[Stepper]:
        with self.open() as running:
            yield Carrier(running.run, links)

    def run(self, samples: Sequence[Feeds], *, optimized: bool = False) -> list[Feeds]:
        """Outputs from a fresh start, at which random ops draw the same numbers again."""
        with self.open(optimized=optimized) as running:
            return [running.run(feeds) for feeds in samples]
