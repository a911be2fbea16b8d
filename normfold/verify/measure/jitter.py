"""Jitter: how far rounding alone moves a reference's outputs. Limits are multiples of it."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from normfold.errors import RunError
from normfold.inputs.generate import Sample
from normfold.options import Feeds
from normfold.runners import rounding
from normfold.runners.runner import Runner
from normfold.verify.measure import metrics
from normfold.verify.measure.excuses import Excuses
from normfold.verify.pair.side import Models


class Jitter:
    """Measured one variant at a time. It only grows, so a check stops once that is enough."""

    def __init__(self, models: Models, samples: list[Sample], excuses: list[Excuses]) -> None:
        self._reference, self._candidate = models.reference, models.candidate
        self._samples, self._excuses = samples, excuses
        self._rng = np.random.default_rng(self._candidate.runtime.settings.seed)
        self._pending = self._variants()
        self.by_output: dict[str, float] = defaultdict(float)
        self.runs = 0
        self.failures: list[str] = []

    def measure_more(self) -> bool:
        """False if no variant is left."""
        for variant, plain in self._pending:
            # One input is enough to show chaos, and mostly to explain the error as well.
            samples = self._samples if self.runs else self._samples[:1]
            feeds = [rounding.nudged_feeds(sample.feeds, self._rng) for sample in samples]
            try:
                moved = variant.run(feeds)
            except RunError as error:
                self.failures.append(str(error))
                continue
            self.runs += 1
            moved = [own.applied(a, b) for own, a, b in zip(self._excuses, plain, moved)]
            for name in plain[0]:
                gaps = (metrics.gap(a[name], b[name]) for a, b in zip(plain, moved))
                self.by_output[name] = max(self.by_output[name], metrics.widest(*gaps).error)
            return True
        return False

    def as_shipped(self, name: str, own: list[Feeds]) -> float:
        """Around the outputs of the optimized reference, whose kernels may round more coarsely."""
        feeds = [rounding.nudged_feeds(sample.feeds, self._rng) for sample in self._samples]
        moved = next(self._reference.variants(self._rng)).run(feeds, optimized=True)
        return metrics.widest(*(metrics.gap(a[name], b[name]) for a, b in zip(own, moved))).error

    def _variants(self) -> Iterator[tuple[Runner, list[Feeds]]]:
        """Each with the outputs that it is a variant of."""
        expected = [sample.outputs for sample in self._samples]
        yield from ((variant, expected) for variant in self._reference.variants(self._rng))
        if self._reference.graph() is None:  # Only a graph can add in other orders.
            own = self._candidate.run([sample.feeds for sample in self._samples])
            stand_ins = self._candidate.other_summations if self.runs else self._candidate.variants
            yield from ((variant, own) for variant in stand_ins(self._rng))
