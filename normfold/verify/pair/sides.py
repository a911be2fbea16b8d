"""Two models on one input, and the nodes that are the same in both, whatever they are called."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.graph.signatures import Contents, Signatures
from normfold.io import tensors
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.runners.model import ModelRunner
from normfold.verify.measure import excuses, formats
from normfold.verify.measure.formats import Format
from normfold.verify.measure.padding import Padding
from normfold.verify.measure.ties import is_discrete
from normfold.verify.pair import exposed
from normfold.verify.pair.activations import Activations
from normfold.verify.pair.side import Side, Stretch


class Sides:
    """If they are `lossy`, a tensor may stand for one in another number format."""

    def __init__(self, runners: Iterable[ModelRunner], padding: Padding, *, lossy: bool) -> None:
        self.padding, feeds = padding, padding.feeds
        given = list(runners)
        models = exposed.both(*(own.model for own in given), lossy=lossy)
        old, new = (Side(own.of(model), feeds) for own, model in zip(given, models))
        self.old, self.new = old, new
        self.may_be_centred = exposed.may_be_centred(old.model, new.model)
        self.is_lossy, self.settings = lossy, new.settings
        self.truth = Activations(old, feeds, any_half=lossy)
        contents = Contents()
        self._before, self._after = Signatures(old, contents), Signatures(new, contents)
        doubles = self._before.merge_doubles()
        self._after.merge_doubles()
        self._alike: dict[Hashable, list[int]] = defaultdict(list)
        for index, (node, reads) in enumerate(zip(old.nodes, old.reads)):
            if doubles.isdisjoint(node.output):
                sources = tuple(name if name in old.dynamic else None for name in reads)
                self._alike[self._before.nodes[index], len(node.output), sources].append(index)

    def format(self, old: Stretch, new: Stretch) -> Format:
        if not self.is_lossy:
            return Format.FLOAT32
        found = (item for own in (old, new) for at in own.indices for item in own.side.formats[at])
        at_end = formats.of_type(self.old.halves.get(old.end, ir.DataType.FLOAT))
        return formats.coarsest([at_end, *found])

    def typed(self, name: str, value: Any) -> Any:
        """A value of the reference, as this tensor of the candidate holds it."""
        if not self.is_lossy or not tensors.is_float(value):
            return value
        if (half := self.new.halves.get(name)) is None:
            return value.astype(np.float32) if value.itemsize < 4 else value
        dtype = ir.DataType(half)
        most = float(tensors.limits(dtype).max)  # So that an overflow counts only where it arises.
        return np.asarray(np.clip(value.astype(np.float32), -most, most)).astype(dtype.numpy())

    def in_order(self, name: str, expected: Any, actual: Any) -> Any:
        """A tensor of the candidate, with any rows that a selection picked ordered as expected."""
        return excuses.in_order({name: expected}, {name: actual}, self.new.lists)[name]

    def is_same_constant(self, own: str, other: str) -> bool:
        return self._after.constants.get(own, own) == self._before.constants.get(other, other)

    def twin(self, index: int, partner: Mapping[str, str]) -> dict[str, str]:
        """The reference's name for each output of the candidate's node; empty if it has no twin."""
        node, new = self.new.nodes[index], self.new
        sources = tuple(partner.get(n, "") if n in new.dynamic else None for n in new.reads[index])
        alike = self._alike.get((self._after.nodes[index], len(node.output), sources), ())
        twins = [self.old.nodes[other] for other in alike if self._are_twins(index, other)]
        twins.sort(key=lambda twin: twin.output[0] != node.output[0])
        return dict(filter(all, zip(node.output, twins[0].output))) if twins else {}

    def _are_twins(self, index: int, other: int) -> bool:
        """Running one would show nothing. A decision in half precision only tips near ties."""
        old, new = self.old, self.new
        node, reads = new.nodes[index], zip(new.reads[index], old.reads[other])
        constants = [(a, b) for a, b in reads if a not in new.dynamic]
        changed = [pair for pair in constants if not self.is_same_constant(*pair)]
        if is_discrete(node):
            return all(self._is_rounded(*pair) for pair in changed)
        only_moves = Trait.PICKS in table.of(node) or node.op_type in ("Concat", "Where")
        types = zip(map(new.halves.get, node.output), map(old.halves.get, old.nodes[other].output))
        return not changed and (only_moves or all(a == b for a, b in types))

    def _is_rounded(self, own: str, other: str) -> bool:
        """Whether a threshold is the same but for half precision, which keeps a count as it is."""
        new, old = self.new.numbers(own), self.old.numbers(other)
        share = 0 if all(number.is_integer() for number in old) else Format.BFLOAT16.step / 2
        is_retyped = self.new.halves.get(own) != self.old.halves.get(other)
        return is_retyped and 0 < len(new) == len(old) and np.allclose(new, old, share, 0)
