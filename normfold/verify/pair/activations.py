"""Every activation of the reference for one input, on disk, and a search among them by value."""

from collections import defaultdict
from functools import cache
from typing import Any

import numpy as np

from normfold.graph.dataflow import Dataflow
from normfold.io import tensors
from normfold.io.tensors import Array
from normfold.options import Feeds
from normfold.runners import stepwise
from normfold.runners.model import ModelRunner
from normfold.runners.scratch import fetched
from normfold.verify.measure.noise import Noise

_SAMPLED = 512  # Elements by which a tensor's likely partners are found.
_SHORTLIST = 3  # Tensors that are then compared in full.


@cache
def _places(size: int) -> Array:
    return (
        np.random.default_rng(0).integers(size, size=_SAMPLED)
        if size > _SAMPLED
        else np.arange(size)
    )


def _sample(array: Array) -> Array:
    return np.asarray(array.reshape(-1)[_places(array.size)], np.float32)


class Activations:
    """Of one run."""

    def __init__(self, runner: ModelRunner, flow: Dataflow, feeds: Feeds) -> None:
        self._flow = flow
        self._held: Feeds = {}
        self._by_shape: dict[tuple[int, ...], dict[str, Array]] = defaultdict(dict)
        needed = {name for i in flow.behind(flow.outputs, ())[0] for name in flow.nodes[i].output}
        read = (needed & flow.varying & flow.readers.keys()) | flow.outputs.keys() | flow.inputs
        for found in stepwise.trace(runner.runtime, runner.provider, flow, feeds, read):
            for name, value in found.items():
                self._held[name] = runner.runtime.scratch.keep_if_large(value)
                if tensors.is_float(value):
                    self._by_shape[value.shape][name] = _sample(value)

    def __contains__(self, name: str) -> bool:
        return name in self._held

    def __getitem__(self, name: str) -> Any:
        return fetched(self._held[name])

    def position(self, name: str) -> int:
        return self._flow.position.get(name, -1)

    def like(self, array: Array, start: int) -> dict[str, Noise]:
        """Those of its shape from a position on, in order, each with the noise in a sample."""
        own, others = _sample(array), self._by_shape.get(array.shape, {})
        return {
            name: Noise(other, own)
            for name, other in others.items()
            if self.position(name) >= start
        }

    @staticmethod
    def closest(found: dict[str, Noise]) -> list[str]:
        return sorted(found, key=lambda name: -found[name].snr)[:_SHORTLIST]

    def descendants(self, names: list[str], most: int) -> set[str]:
        """These tensors, and the first few that are made from them."""
        found = dict.fromkeys(names)
        pending = list(found)
        for name in pending:
            made = (o for i in self._flow.readers.get(name, ()) for o in self._flow.nodes[i].output)
            new = [item for item in made if item in self._held and item not in found]
            found |= dict.fromkeys(new)
            pending += new if len(found) < most else ()
        return set(found)
