"""The reference's activations for one input, and a search among them by value."""

from collections import defaultdict
from collections.abc import Hashable
from functools import cache, cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from normfold.io import tensors
from normfold.io.tensors import MASKED, Array
from normfold.options import Feeds
from normfold.runners.scratch import fetched
from normfold.verify.pair.side import Side

_SAMPLED = 512  # Elements by which a tensor's likely partners are found.
_MOST_HELD = 64 << 20  # Bytes. A larger tensor goes to disk only once it is asked for.


class Likeness(NamedTuple):
    """By a sample. `noise` is the energy of the difference, as a share of the tensor's own."""

    names: list[str]
    noise: Array
    cosine: Array

    def among(self, kept: list[bool]) -> "Likeness":
        return Likeness([*compress(self.names, kept)], self.noise[kept], self.cosine[kept])


class Activations:
    """Nothing runs until one is asked for."""

    def __init__(self, side: Side, feeds: Feeds, *, any_half: bool) -> None:
        """With `any_half`, a float32 tensor may be like one in half precision."""
        self._side, self._feeds, self._any_half = side, feeds, any_half
        self._held, self._keep = dict(feeds), side.runner.runtime.scratch.keep_if_large

    def __getitem__(self, name: str) -> Any:
        if name not in self._held:
            _ = self._samples
        if name not in self._held:
            found = self._side.computed([name], self._held, self.__getitem__)
            self._held[name] = self._keep(found[name])
        return fetched(self._held[name])

    @cached_property
    def _samples(self) -> dict[Hashable, tuple[list[str], Array, Array]]:
        """For each kind of tensor: the names in their order, their places and their samples."""
        side = self._side
        wanted = side.dynamic.intersection(side.reached(side.outputs, backward=True))
        kinds: dict[Hashable, dict[str, Array]] = defaultdict(dict)
        for name, value in side.traced(wanted, self._feeds):
            if name not in self._held and getattr(value, "nbytes", 0) <= _MOST_HELD:
                self._held[name] = self._keep(value)
            if name in side.varying and tensors.is_float(value) and value.size:
                kinds[self._kind(value)][name] = np.nan_to_num(_sample(value), posinf=0)
        return {
            kind: ([*own], np.array([*map(self.position, own)]), np.stack([*own.values()]))
            for kind, own in kinds.items()
        }

    def _kind(self, array: Array) -> Hashable:
        return array.shape, array.itemsize > 4 if self._any_half else array.dtype

    def position(self, name: str) -> int:
        return self._side.position.get(name, -1)

    def like(self, array: Array, start: int) -> Likeness:
        """Those of its shape and type from a position on. A flat tensor is like none of them."""
        if (found := self._samples.get(self._kind(array))) is None:
            return Likeness([], np.empty(0), np.empty(0))
        first, own = int(np.searchsorted(found[1], start)), _sample(array)
        names, others = found[0][first:], found[2][first:]
        if not (is_finite := np.isfinite(own)).all():
            own, others = own[is_finite], others[:, is_finite]
        if not own.size or not np.ptp(own):
            return Likeness(names, np.full(len(names), np.inf), np.zeros(len(names)))
        with np.errstate(all="ignore"):
            energy, energies = own @ own, np.einsum("ij,ij->i", others, others)
            products = others @ own
            cosine = np.nan_to_num(products / np.sqrt(energy * energies))
            return Likeness(names, np.abs(energies - 2 * products + energy) / energy, cosine)


@cache
def _places(size: int) -> Array:
    rng = np.random.default_rng(0)
    return rng.integers(size, size=_SAMPLED) if size > _SAMPLED else np.arange(size)


def _sample(array: Array) -> Array:
    """Without a mask's fill, which would hide every other difference."""
    values = array.reshape(-1)[_places(array.size)].astype(np.float64)
    is_loud = abs(values.max()) > MASKED and np.isfinite(values.max())
    return values if is_loud else np.where(values <= -MASKED, 0, values)
