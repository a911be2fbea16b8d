"""Nodes that are the same in both models, whatever they are called."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

import numpy as np

from normfold.graph.dataflow import Dataflow
from normfold.graph.signatures import Signatures
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.verify.measure.decisions import is_discrete
from normfold.verify.measure.formats import Format


class Twins:
    """Running one would show nothing. A decision in half precision only tips near ties."""

    def __init__(self, old: Dataflow, new: Dataflow) -> None:
        """Changes both flows, so that neither computes a value twice."""
        self._old, self._new = old, new
        self._before, self._after = Signatures(old), Signatures(new)
        doubles = self._before.merge_doubles()
        self._after.merge_doubles()
        self._alike: dict[Hashable, list[int]] = defaultdict(list)
        for index, (node, reads) in enumerate(zip(old.nodes, old.reads)):
            if doubles.isdisjoint(node.output):
                sources = tuple(name if name in old.dynamic else None for name in reads)
                self._alike[self._before.nodes[index], len(node.output), sources].append(index)

    def is_same_constant(self, own: str, other: str) -> bool:
        return self._after.constants.get(own, own) == self._before.constants.get(other, other)

    def pairs(self, index: int, partner: Mapping[str, str]) -> dict[str, str]:
        """The reference's name for each output of the candidate's node; empty if it has no twin."""
        node, new = self._new.nodes[index], self._new
        sources = tuple(partner.get(n, "") if n in new.dynamic else None for n in new.reads[index])
        alike = self._alike.get((self._after.nodes[index], len(node.output), sources), ())
        twins = [self._old.nodes[other] for other in alike if self._are_twins(index, other)]
        twins.sort(key=lambda twin: twin.output[0] != node.output[0])
        return dict(filter(all, zip(node.output, twins[0].output))) if twins else {}

    def _are_twins(self, index: int, other: int) -> bool:
        old, new = self._old, self._new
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
        new, old = self._new.numbers(own), self._old.numbers(other)
        share = 0 if all(number.is_integer() for number in old) else Format.BFLOAT16.step / 2
        is_retyped = self._new.halves.get(own) != self._old.halves.get(other)
        return is_retyped and 0 < len(new) == len(old) and np.allclose(new, old, share, 0)
