"""A runner for an ONNX model, which can also run pieces and variants of it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np

from normfold import providers
from normfold.graph.halves import has_halves
from normfold.io import protos
from normfold.io.stored_model import StoredModel
from normfold.options import Feeds
from normfold.runners import rounding, stepwise
from normfold.runners.float64 import in_float64
from normfold.runners.runner import Runner, Running, Stepper
from normfold.runners.runtime import Runtime

# Another kernel is off by this many last places, which tips values over a quantizer's step where
# one place may tip none.
_UNITS_OF_A_KERNEL = 16


@dataclass
class ModelRunner(Runner):
    """One model on one provider."""

    runtime: Runtime
    provider: str
    model: StoredModel

    def of(self, model: StoredModel) -> "ModelRunner":
        """Another model, run in the same way."""
        return replace(self, model=model)

    def graph(self) -> StoredModel:
        return self.model

    def beside(self, other: Runner) -> "ModelRunner | None":
        """The other side of a comparison as one that can run pieces, if it has a graph."""
        model = other.graph()
        return None if model is None else replace(self, provider=other.provider, model=model)

    @contextmanager
    def open(self, *, optimized: bool = False, budget: int = 0) -> Iterator[Running]:
        with ExitStack() as cleanup:
            if self._needs_stretches and not optimized:
                yield stepwise.LongSession(self.runtime, self.provider, self.model, cleanup, budget)
            else:
                options = {"optimized": optimized, "budget": budget}
                yield cleanup.enter_context(
                    self.runtime.session(self.model, self.provider, **options)
                )

    @contextmanager
    def stepper(self, links: dict[str, str]) -> Iterator[Stepper]:
        """As in production; but on the CPU, half precision rounds only with the optimizer off."""
        is_emulated = providers.of(self.provider).is_plain_cpu and has_halves(self.model.proto)
        options = {"optimized": not is_emulated, "runs_often": True}
        with self.runtime.session(self.model, self.provider, **options) as session:
            session.worker.call("carry", session.key, links)
            yield session

    def run_piece(self, samples: Sequence[Feeds]) -> list[Feeds]:
        """`run` in one call to the worker, for a model that is small."""
        return self.runtime.run(self.model, self.provider, samples)

    def variants(self, rng: np.random.Generator) -> Iterator[Runner]:
        for _ in range(2):
            yield self.of(rounding.with_nudged_vectors(self.model, rng))
        yield from self.other_summations(rng)
        if any(map(protos.is_quantizer, protos.all_nodes(self.model.proto))):
            yield self.of(rounding.with_nudged_vectors(self.model, rng, _UNITS_OF_A_KERNEL))

    def other_summations(self, rng: np.random.Generator) -> Iterator[Runner]:
        """A long sum has an error that no nudge of its terms shows."""
        for change in (in_float64, rounding.with_shaken_sums):
            yield self.of(change(rounding.with_nudged_vectors(self.model, rng)))

    @property
    def _needs_stretches(self) -> bool:
        return providers.of(self.provider).is_plain_cpu and stepwise.is_too_long(self.model)


class StreamingRunner(ModelRunner):
    """Holds only some of a large model's weights at a time, for the price of loading them anew."""

    @contextmanager
    def open(self, *, optimized: bool = False, budget: int = 0) -> Iterator[Running]:
        is_large = self.model.size() > 2 * stepwise.WEIGHTS_PER_STRETCH
        if is_large and not optimized and stepwise.has_stretches(self.model):
            yield stepwise.LongSession(self.runtime, self.provider, self.model, None, budget)
        else:
            with super().open(optimized=optimized, budget=budget) as running:
                yield running
