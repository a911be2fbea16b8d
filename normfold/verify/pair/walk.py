"""Go through the candidate, and run each layer alone on the reference's activations.

Quantizers rename and fuse tensors, and their noise piles up. So each tensor is paired by its value
as soon as it is made, and then replaced by its partner: what is measured is one layer's loss.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from normfold.graph.dataflow import Dataflow
from normfold.io import tensors
from normfold.options import Feeds
from normfold.progress import track
from normfold.runners.model import ModelRunner
from normfold.verify.lossy import epsilons
from normfold.verify.lossy.twins import Twins
from normfold.verify.lossy.undoing import Undoing
from normfold.verify.measure.formats import Format
from normfold.verify.measure.losses import Judge, Layer, Span
from normfold.verify.measure.padding import Padding
from normfold.verify.pair import codes
from normfold.verify.pair.activations import Activations
from normfold.verify.pair.steps import Steps

_NEAR = 64  # Tensors after a layer's inputs, among which a faulty tensor's partner is sought.
_LIKELY = 0.5  # The cosine from which a tensor is taken for a faulty copy of another.
_AS_GOOD = 1  # dB within which noise decides which of two partners fits better.


class Walk:
    """For one input. With `every_node`, twins are run too, as two providers may differ on them."""

    def __init__(
        self,
        runners: tuple[ModelRunner, ModelRunner],
        feeds: Feeds,
        padding: Padding | None,
        *,
        tolerance: tuple[float, float] | None = None,
        every_node: bool = False,
    ) -> None:
        reference, candidate = (side.of(codes.with_real_values(side.model)) for side in runners)
        self._old, self._new = Dataflow(reference.model, feeds), Dataflow(candidate.model, feeds)
        self._progress = candidate.runtime.settings.progress
        self._progress("Running the reference", 0, 1)
        self._reference = reference
        self._truth = Activations(reference, self._old, feeds)
        self._steps = Steps(candidate, self._new, self._truth, feeds)
        self._judge = Judge(
            reference, (self._old, self._new), self._truth, self._steps, padding, tolerance
        )
        self._tolerance = tolerance
        self._twins, self._every_node = Twins(self._old, self._new), every_node
        self._partner = {name: name for name in feeds}
        self._old_cuts = set(feeds)
        self._layers: dict[str, Layer] = {}
        self._others: dict[str, list[Layer]] = {}  # Partners that fit about as well.

    def run(self) -> list[Layer]:
        """The layers in their order. Raises `RunError` if one does not run."""
        for index, outputs in track(list(self._nodes()), "Comparing layers", self._progress):
            if not self._step(index, outputs):
                self._try_other_partners(index, outputs)
        if any(not layer.passes for layer in self._layers.values()):
            order = [item for item in self._nodes() if self._new.varying.intersection(item[1])]
            self._layers = Undoing(
                self._new, order, self._steps, self._judge, self._partner, self._layers
            ).run()
        elif self._tolerance is None:  # Where a tool has moved scales, it has moved each ε too.
            for span, epsilon in self._with_other_epsilons():
                self._probe(self._layers[span.end], span, epsilon)
        return list(self._layers.values())

    def _with_other_epsilons(self) -> Iterator[tuple[Span, float]]:
        cuts = _Cuts(self._partner, self._steps)
        for name, layer in self._layers.items():
            if layer.format.least_snr >= Format.BFLOAT16.least_snr:
                indices, starts = self._new.behind([name], cuts)
                old, old_starts = self._old.behind([layer.name], self._old_cuts)
                span = Span(name, indices, [*starts], layer.name, old, [*old_starts])
                is_aligned = len(starts) == 1 and old_starts == {self._partner[min(starts)]}
                if is_aligned and (
                    epsilon := epsilons.larger_if_other((self._old, self._new), span)
                ):
                    yield span, epsilon

    def _probe(self, layer: Layer, span: Span, epsilon: float) -> None:
        (old,), (new,) = span.old_starts, span.starts
        if (
            old not in self._truth
            or not tensors.is_float(real := self._truth[old])
            or not real.size
        ):
            return
        like = {old: real}, {new: self._steps.value(new)}
        snr = epsilons.snr_when_faint(self._reference, (self._old, self._new), span, like, epsilon)
        if snr < epsilons.LEAST_SNR:
            layer.snr, layer.passes = snr, False
            layer.cause, layer.figures = epsilons.WRONG_EPSILON, "that shows on faint inputs"

    def _step(self, index: int, outputs: list[str]) -> bool:
        """Whether nothing failed."""
        for name in outputs:
            self._layers.pop(name, None)
            self._partner.pop(name, None)
        if not self._is_twin(index, outputs) and self._steps.is_worth_running(outputs):
            for name, value in self._steps.run(outputs).items():
                self._pair(name, value)
        return all(self._layers[name].passes for name in outputs if name in self._layers)

    def _try_other_partners(self, index: int, outputs: list[str]) -> None:
        """Under the noise of int8, a product looks just like itself plus a small bias."""
        doubtful = [name for name in sorted(self._steps.starts(outputs)) if self._others.get(name)]
        for name in doubtful:
            first = self._layers[name]
            for other in self._others[name]:
                self._adopt(name, other)
                if self._step(index, outputs) and self._partner.keys() >= {*outputs}:
                    return
            self._adopt(name, first)
        if self._unpair_premature(outputs) or doubtful:
            self._step(index, outputs)

    def _unpair_premature(self, outputs: list[str]) -> bool:
        """A product whose bias is yet to come may have been taken for the whole layer."""
        own = [self._layers[name] for name in outputs if name in self._layers]
        ends = {layer.name for layer in own if layer.format is Format.FLOAT32}
        starts = sorted(
            self._steps.starts(outputs) & self._layers.keys() - self._new.outputs.keys()
        )
        early = [name for name in starts if self._layers[name].name in ends]
        early = [name for name in early if self._layers[name].format is not Format.FLOAT32]
        for name in early:
            del self._layers[name]
            self._partner.pop(name, None)
            self._steps.keep(name, self._steps.run([name])[name])
        self._old_cuts = {other for name, other in self._partner.items() if name in self._steps}
        return bool(early)

    def _adopt(self, name: str, layer: Layer, own: Any = None) -> None:
        self._layers[name], self._partner[name] = layer, layer.name
        self._old_cuts.add(layer.name)
        self._steps.borrow(name, layer.name, own)

    def _nodes(self) -> Iterator[tuple[int, list[str]]]:
        new = self._new
        for index in new.behind(new.outputs, ())[0]:
            used = [n for n in new.nodes[index].output if n in new.readers or n in new.outputs]
            if new.dynamic.intersection(used) or new.outputs.keys() & used:
                yield index, used

    def _is_twin(self, index: int, outputs: list[str]) -> bool:
        pairs = self._twins.pairs(index, self._partner)
        data = [name for name in outputs if name in self._new.varying]
        if not pairs or any(pairs.get(name, "") not in self._truth for name in data):
            return False
        if any(pairs.get(name) != name for name in outputs if name in self._new.outputs):
            return False
        if self._every_node and data and all(tensors.is_float(self._truth[pairs[n]]) for n in data):
            return False
        self._partner |= pairs
        self._old_cuts.update(pairs[name] for name in data)
        for name in data:
            self._steps.borrow(name, pairs[name])
        return True

    def _pair(self, name: str, value: Any) -> None:
        layer = self._layer(name, value)
        if layer is not None:
            self._layers[name] = layer
        if (
            layer is None
            or not tensors.is_float(value)
            or value.shape != np.shape(self._truth[layer.name])
        ):
            self._steps.keep(name, value)
            return
        self._adopt(name, layer, value)

    def _layer(self, name: str, value: Any) -> Layer | None:
        """With the tensor that fits; failing that, with one that a fault may have hit."""
        cuts = _Cuts(self._partner, self._steps)
        indices, starts = self._new.behind([name], cuts)

        def span(partner: str) -> Span:
            is_start = partner in partners
            old = ([], {partner}) if is_start else self._old.behind([partner], self._old_cuts)
            return Span(name, indices, sorted(starts), partner, old[0], sorted(old[1]))

        partners = [self._partner[s] for s in starts if s in self._new.varying]
        if name in self._new.outputs:
            return self._judge.layer(span(name), value)
        if not tensors.is_float(value) or not value.size:
            return None
        sources = self._data_sources(name, cuts)
        others = self._truth.like(value, max(map(self._truth.position, sources), default=-1))
        choices = dict.fromkeys([*[name] * (name in others), *self._truth.closest(others)])
        layers = {other: self._judge.at_a_glance(span(other), value) for other in choices}
        if passing := [layer for layer in layers.values() if layer.passes]:
            passing.sort(key=lambda layer: -layer.snr - _AS_GOOD * (layer.name == name))
            self._others[name] = [
                item for item in passing[1:] if item.snr > passing[0].snr - _AS_GOOD
            ]
            return passing[0]
        near = self._truth.descendants(sources, _NEAR).intersection(others)
        likely = max(
            sorted(near, key=self._truth.position), key=lambda n: others[n].cosine, default=None
        )
        if name in others and (
            others[name].cosine >= _LIKELY or likely is None or others[likely].cosine < _LIKELY
        ):
            return self._judge.layer(span(name), value)
        if likely is not None and others[likely].cosine >= _LIKELY:
            return self._judge.layer(span(likely), value)
        return None

    def _data_sources(self, name: str, cuts: "_Cuts") -> list[str]:
        """The partners of the tensors whose elements, not only sizes, this one is made from."""
        found, pending, seen = [], [name], {name}
        while pending:
            for read in self._new.reads[self._new.position[pending.pop()]]:
                if read in self._new.varying and read not in seen:
                    seen.add(read)
                    found += [self._partner[read]] if read in cuts else []
                    pending += [] if read in cuts else [read]
        return found


class _Cuts:
    """The paired tensors that have a value."""

    def __init__(self, partner: dict[str, str], steps: Steps) -> None:
        self._partner, self._steps = partner, steps

    def __contains__(self, name: object) -> bool:
        return name in self._partner and name in self._steps
