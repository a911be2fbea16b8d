"""Go through the candidate, and pair each of its tensors with one of the reference.

Tools rename and fuse tensors, and noise or a fault spoils all that follows. So a node with no twin
runs on the reference's activations, and its result is paired by value and replaced by its partner.
"""

from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from normfold.graph import codes
from normfold.graph.dataflow import Dataflow
from normfold.io import tensors
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.progress import track
from normfold.runners.scratch import fetched
from normfold.verify import limits
from normfold.verify.measure import noise
from normfold.verify.measure.formats import Format
from normfold.verify.measure.losses import Layer, Losses
from normfold.verify.pair.activations import Likeness
from normfold.verify.pair.segments import Cuts
from normfold.verify.pair.side import Segment
from normfold.verify.pair.sides import Sides

_SHORTLIST = 4  # Likely partners that are compared in full.
_AS_GOOD = 1  # dB within which noise decides which of two partners fits better.


class Changed(NamedTuple):
    """The tensors that a tool seems to have changed on purpose. The sets only grow."""

    far: set[str]  # Each gets only a close partner.
    doubted: set[str]  # Only one that it passes with.
    banned: set[str]  # None.


class Walk:
    """Raises `RunError` if a node does not run."""

    def __init__(self, sides: Sides, losses: Losses, changed: Changed) -> None:
        self._sides, self._losses, self._changed = sides, losses, changed
        self._new = new = sides.new
        self.cuts = Cuts(sides)
        self._own: Feeds = {}
        self._raw = codes.raw_tensors(sides.new)
        self._layers: dict[str, Layer] = {}
        self._others: dict[str, list[Layer]] = {}  # Partners that fit about as well.
        needed = [i for i in new.behind(new.outputs, ())[0] if new.dynamic & {*new.nodes[i].output}]
        for index in track(needed, "Pairing tensors", sides.settings.progress):
            outputs = [n for n in new.nodes[index].output if n in new.readers or n in new.outputs]
            if not self._step(index, outputs):
                self._doubt_starts(index, outputs)

    def __contains__(self, name: object) -> bool:
        """Whether that tensor has a value."""
        return name in self._own or name in self.cuts.partner

    def value(self, name: str) -> Any:
        if name in self._own:
            return fetched(self._own[name])
        return self._sides.typed(name, self._sides.truth[self.cuts.partner[name]])

    def loss(self, segment: Segment) -> Layer:
        """Pairing has mostly shown it already. A failure gets a second look."""
        layer = self._layers.get(segment.new.end)
        if layer and layer.segment == segment and layer.passes:
            return layer
        return self._losses.layer(segment, {name: self.value(name) for name in segment.new.starts})

    def passes(self, name: str) -> bool:
        """Whether nothing is wrong with that tensor on the real input."""
        return name not in self._layers or self._layers[name].passes

    def doubt_twins(self) -> None:
        """Run them too, as two providers may differ on one."""
        computed = self._new.varying - self._new.inputs
        for name in [name for name in self.cuts.partner if name in computed]:
            if tensors.is_float(value := self._new.computed([name], self, self.value)[name]):
                segment = self.cuts.between(name, self.cuts.partner[name])
                if not self._losses.at_a_glance(segment, value).passes:
                    self.cuts.guessed.add(name)

    def _step(self, index: int, outputs: list[str]) -> bool:
        """Whether nothing failed."""
        new, twins = self._new, self._sides.twin(index, self.cuts.partner)
        for name in outputs:
            self._forget(name)
        if all(n in twins and (twins[n] == n or n not in new.outputs) for n in outputs):
            for name in outputs:
                self.cuts.pair(name, twins[name])
        # Sizes and integer codes are computed along with the layer that reads them.
        elif any(n in new.outputs or (n in new.varying and n not in self._raw) for n in outputs):
            for name, value in self._new.computed(outputs, self, self.value).items():
                self._adopt(name, self._layer(name, value), value)
        return all(map(self.passes, outputs))

    def _forget(self, name: str) -> None:
        self._layers.pop(name, None)
        self._own.pop(name, None)
        self.cuts.unpair(name)

    def _adopt(self, name: str, layer: Layer | None, value: Any = None) -> None:
        """Go on with the partner's value; but with the own fills, which fit the own type."""
        self._forget(name)
        if layer is not None:
            self._layers[name] = layer
            self.cuts.pair(name, layer.segment.old.end)
            self.cuts.guessed.add(name)
            if not self._sides.is_lossy or not tensors.is_float(value):
                return
            if (fills := noise.fills(self._sides.truth[layer.segment.old.end], value)) is None:
                return
            value = np.where(fills, value, self.value(name))
        if value is not None:
            self._own[name] = self._new.runner.runtime.scratch.keep_if_large(value)

    def _doubt_starts(self, index: int, outputs: list[str]) -> None:
        """Under the noise of int8, a tensor looks just like itself plus something small."""
        starts = [name for name in self._new.behind(outputs, self)[1] if self._others.get(name)]
        for name in sorted(starts):
            first = self._layers[name]
            for other in self._others[name]:
                self._adopt(name, other)
                if self._step(index, outputs) and self.cuts.partner.keys() >= {*outputs}:
                    return
            self._adopt(name, first)
        if starts:
            self._step(index, outputs)

    def _layer(self, name: str, value: Any) -> Layer | None:
        """With the tensor that fits; failing that, with one that a fault may have hit."""

        def against(partner: str) -> Layer:
            return self._losses.at_a_glance(self.cuts.between(name, partner), value)

        old, truth = self._sides.old, self._sides.truth
        self._others.pop(name, None)
        if name in self._changed.banned or not isinstance(value, np.ndarray):
            return None
        if name in self._new.outputs:
            return against(name) if value.shape == np.shape(truth[name]) else None
        if not tensors.is_float(value) or not value.size:
            return None
        sources = self._sources(name)
        like = truth.like(value, max(map(truth.position, sources), default=-1))
        awaits_bias = self._sides.is_lossy and _awaits_bias(name, self._new)
        if awaits_bias and self._new.stretch(name, self.cuts.partner).having(Trait.LINEAR):
            # It would be taken for a whole layer whose bias is below its noise.
            like = like.among([_awaits_bias(other, old) for other in like.names])
        shortlist = self._shortlist(name, like)
        may_be_centred = self._sides.may_be_centred and shortlist
        if may_be_centred and noise.is_centred(truth[shortlist[0]], value):
            return None  # It is close to its old self, but what reads it needs it as it is.
        layers = list(map(against, shortlist))
        is_doubted = name in self._changed.doubted
        if fitting := [item for item in layers if item.passes or (item.fits and not is_doubted)]:
            best = min(max(layer.snr for layer in fitting), Format.FLOAT32.least_snr)
            first, *others = (layer for layer in fitting if layer.snr > best - _AS_GOOD)
            if first.segment.is_lossy:
                self._others[name] = others
            return first
        if is_doubted:
            return None
        if name in self._changed.far:
            close = (layer for layer in layers if layer.snr >= limits.CLOSE_DB)
            return max(close, key=lambda layer: layer.snr, default=None)
        cosines = dict(zip(like.names, like.cosine))
        if self.cuts.between(name, (sources or like.names or [name])[0]).is_lossy:
            after = islice(old.reached(sources, lambda _, n: n in old.varying), limits.REACH)
            near = sorted((other for other in after if other in cosines), key=truth.position)
            likely = max(near, key=cosines.__getitem__, default=name)
            if cosines.get(name, 0) < limits.LIKELY_COSINE <= cosines.get(likely, 0):
                return against(likely)
        return against(name) if name in cosines else None

    def _shortlist(self, name: str, like: Likeness) -> list[str]:
        """The closest. Where rounding cannot tell them apart, first those that are made alike."""
        old, op_type = self._sides.old, self._new.maker(name).op_type

        def unlike(other: str) -> tuple[bool, bool]:
            return other != name, old.maker(other).op_type != op_type

        names, apart = like.names, np.maximum(like.noise, limits.FLOAT32_ERROR**2)
        close = np.flatnonzero(apart < limits.CLEARLY_MORE * apart.min(initial=np.inf))
        ranked = sorted(close, key=lambda at: (names[at] != name, apart[at], unlike(names[at])))
        return sorted((names[at] for at in sorted(ranked[:_SHORTLIST])), key=unlike)

    def _sources(self, name: str) -> list[str]:
        """The partners of the tensors whose elements, not only sizes, this one is made from."""
        new, partner = self._new, self.cuts.partner
        own = new.reached([name], lambda _, n: n in new.varying and n not in partner, backward=True)
        reads = (read for made in own for read in new.reads[new.position[made]])
        return [partner[read] for read in reads if read in partner and read in new.varying]


def _awaits_bias(name: str, flow: Dataflow) -> bool:
    """Whether all that happens to it next is that a constant is added."""
    while len(readers := flow.readers.get(name, [])) == 1 and name not in flow.outputs:
        node = flow.nodes[readers[0]]
        if Trait.CAST not in table.of(node):
            return node.op_type == "Add" and not flow.varying.issuperset(node.input)
        name = node.output[0]
    return False
