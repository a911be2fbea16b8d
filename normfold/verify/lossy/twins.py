"""Nodes that are the same in both models, so that running them would show nothing."""

import numpy as np

from normfold.graph.dataflow import Dataflow
from normfold.verify.inputs import thresholds
from normfold.verify.measure.decisions import is_discrete
from normfold.verify.pair.twins import Signatures

_ROUNDED = 2**-8  # How far half precision moves a threshold.


class Twins:
    """A decision in half precision is a twin too: it tips near ties, and nothing else."""

    def __init__(self, old: Dataflow, new: Dataflow) -> None:
        self._old, self._new = old, new
        self._before, self._after = Signatures(old), Signatures(new)

    def pairs(self, index: int, partner: dict[str, str]) -> dict[str, str]:
        """The reference's name for each output of the candidate's node; empty if it has no twin."""
        node, reads = self._new.nodes[index], self._new.reads[index]
        first = next((name for name in reads if name in self._new.dynamic), "")
        is_decision = is_discrete(node)
        for other in self._old.readers.get(partner.get(first, ""), ()):
            twin, old_reads = self._old.nodes[other], self._old.reads[other]
            is_like = self._before.nodes[other] == self._after.nodes[index]
            if not is_like or (len(reads), len(node.output)) != (len(old_reads), len(twin.output)):
                continue
            is_half = any(name in self._new.halves for name in node.output)
            is_half |= any(name in self._old.halves for name in twin.output)
            if is_half and not is_decision:
                continue
            if all(self._is_same(a, b, partner, is_decision) for a, b in zip(reads, old_reads)):
                return {own: name for own, name in zip(node.output, twin.output) if own and name}
        return {}

    def _is_same(self, own: str, other: str, partner: dict[str, str], may_round: bool) -> bool:
        if own in self._new.dynamic:
            return partner.get(own) == other
        if self._after.constants.get(own, 0) == self._before.constants.get(other, 1):
            return True
        new, old = thresholds.numbers(own, self._new), thresholds.numbers(other, self._old)
        is_count = all(number.is_integer() for number in old)
        is_close = 0 < len(new) == len(old) and np.allclose(
            new, old, 0 if is_count else _ROUNDED, 0
        )
        return may_round and is_close
