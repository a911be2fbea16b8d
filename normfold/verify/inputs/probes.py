"""Probes: made-up inputs for one piece of a model, chosen to bring out its faults."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from normfold.graph import epsilons
from normfold.graph.dataflow import Dataflow
from normfold.inputs import roles
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import SMALLEST_HALF, Array
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.verify import limits

WHITE = 255.0  # The largest pixel, at which the rounding of a flat image shows most.
PIXELS = np.linspace(0, 1023, 4096)  # Of up to ten bits, which inputs hold and activations do not.
TIES = np.arange(-3, 4) / 2  # So that maxima repeat and numbers lie between two levels.
POOL = 4096  # Values that stand for a tensor, and the most samples of one piece.
_MAX_AIMS = 6  # Thresholds or ε of one piece that get probes of their own.


@dataclass
class Probes:
    """Makes inputs `like` these, with other numbers in those that are `varied`."""

    like: Feeds
    varied: Collection[str]
    seed: int

    def noise(self, pieces: Iterable[StoredModel]) -> list[Feeds]:
        """Loud, faint, and near √ε, where a wrong ε shows."""
        scales = [1.0, limits.FAINT, limits.FAINTEST]
        is_half = any(self.like[name].dtype == np.float16 for name in self.varied)
        # Fainter noise is mostly subnormal in float16, and in float32 its squares are.
        faintest = math.sqrt(np.finfo(np.float32).smallest_normal) * limits.FAR_MORE**2
        faintest = SMALLEST_HALF * limits.CLEARLY_MORE if is_half else faintest
        flows = [Dataflow(piece, self.like) for piece in pieces]
        found = {number for flow in flows for number in epsilons.within(flow)}
        for root in map(math.sqrt, sorted(found)[:_MAX_AIMS]):
            is_new = all(max(root / scale, scale / root) > limits.CLEARLY_MORE for scale in scales)
            if is_new and root > faintest:
                scales.append(root)
        if any(node.op_type in ("Clip", "Min") for flow in flows for node in flow.nodes):
            scales.append(limits.LOUD)
        return self.at_scales(scales)

    def at_scales(self, scales: list[float]) -> list[Feeds]:
        rng, like = np.random.default_rng(self.seed), self.like
        noise = {name: rng.standard_normal(like[name].shape, np.float32) for name in self.varied}
        for name in self.varied:
            if like[name].any() and like[name].min() >= 0:  # A rewrite may rely on that.
                noise[name] = np.abs(noise[name])
        return self._each(scales, lambda name, scale: noise[name] * scale)

    def aimed(self, numbers: Iterable[float]) -> list[Feeds]:
        """Values around each threshold and between each two, and noise that reaches past them."""
        rng = np.random.default_rng(self.seed)
        # The faint probes reach a smaller one.
        ends = sorted({end for end in numbers if not 0 < abs(end) < limits.FAINTEST})[-_MAX_AIMS:]
        centres = [((a + b) / 2, (b - a) / 2) for a, b in itertools.pairwise(ends)]
        centres += [(end, abs(end) / 2 or 1) for end in ends if end or not centres]

        def drawn(name: str, around: tuple[float, float]) -> Any:
            (centre, width), like = around, self.like[name]
            values = centre + width * rng.standard_normal(like.shape, np.float32)
            return np.clip(values, float(np.finfo(like.dtype).min), float(np.finfo(like.dtype).max))

        return self._each(centres, drawn)

    def picked(self, *pools: Array) -> list[Feeds]:
        """One with the numbers of each pool."""
        rng = np.random.default_rng(self.seed)
        return self._each(pools, lambda name, pool: rng.choice(pool, self.like[name].shape))

    def _each(self, choices: Iterable[Any], draw: Callable[[str, Any], Any]) -> list[Feeds]:
        return [
            self.like | {n: np.asarray(draw(n, choice), self.like[n].dtype) for n in self.varied}
            for choice in choices
            if self.varied
        ]


def padded(like: Feeds, masks: Mapping[str, Sequence[float]]) -> Iterator[Feeds]:
    """With padding on the left, with holes, and with rows that are all padding, in each mask."""
    for name in sorted(masks.keys() & like.keys()):
        mask = like[name]
        width = mask.shape[-1] if mask.ndim else 1
        row, key = np.divmod(np.arange(mask.size).reshape(mask.shape), width)
        patterns = key < (row + 1) % width, (row + key) % 3 == 1, (row % 2 == 0) | (key == 0)
        for fill, is_hidden in itertools.product(masks[name], patterns):
            shown = not fill if mask.dtype == bool else 0
            yield like | {name: np.where(is_hidden, fill, shown).astype(mask.dtype)}


def source(name: str, flow: Dataflow) -> onnx.NodeProto:
    """The node that has computed a tensor's elements. A model may rely on that op's bounds."""
    return flow.maker(flow.lineage(name, Trait.PICKS)[-1])


def centred_axes(name: str, flow: Dataflow) -> tuple[int, ...]:
    """Those along which a tensor is another less its mean."""
    node = flow.maker(name)
    mean = flow.maker(node.input[1]) if node.op_type == "Sub" else onnx.NodeProto()
    if mean.op_type != "ReduceMean" or mean.input[0] != node.input[0]:
        return ()
    attributes = {item.name: onnx.helper.get_attribute_value(item) for item in mean.attribute}
    axes = flow.numbers(mean.input[1]) if mean.input[1:] else attributes.get("axes", ())
    return tuple(map(int, axes)) if attributes.get("keepdims", 1) else ()


def integer_choices(blank: Feeds, piece: StoredModel, seed: int) -> Iterator[list[Feeds]]:
    """Values for a piece's integer and boolean inputs: varied ones, then zeros in case those fail.

    Indices into a table get as many samples as it takes to read every row.
    """
    if integers := {name: a for name, a in blank.items() if a.dtype.kind in "iub" and a.size}:
        rng, flow, runs = np.random.default_rng(seed), Dataflow(piece, blank), dict[str, Array]()
        for name, array in integers.items():
            use = roles.use_of(name, flow)
            top = 2 if array.dtype == bool else 128 if array.itemsize == 1 else limits.SMALL_COUNT
            count = use.rows if use.role is roles.Role.INDICES else top
            shape = min(-(-count // array.size), POOL), *array.shape
            runs[name] = np.resize(rng.permutation(count), shape).astype(array.dtype)
        count = max(map(len, runs.values()))
        yield [{name: run[i % len(run), ...] for name, run in runs.items()} for i in range(count)]
    yield [{}]
