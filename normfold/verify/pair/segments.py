"""Cut two models where they hold the same values, into the segments that differ."""

import heapq
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from normfold.graph.dataflow import Dataflow
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.verify.pair.twins import Pairer, Pairs

_MAX_WIDENINGS = 48  # Steps by which a segment may grow to start from common tensors.
_MAX_LONGER = 32  # Nodes by which it may grow to end at a later one.
# These do not see some changes of their input: a shift, a scale, or what lies below zero.
FORGETFUL = {"Softmax", "LogSoftmax", "Relu", "Clip", "Max", "Sub", "Div", "LpNormalization"}
FORGETFUL |= table.names(Trait.NORM)


@dataclass(frozen=True)
class Segment:
    """Names are the candidate's, except in `old_end`, `old_starts` and the values of `starts`."""

    end: str
    old_end: str
    nodes: tuple[int, ...]
    old_nodes: tuple[int, ...]
    starts: tuple[tuple[str, str], ...]
    old_starts: tuple[str, ...]


class _Cuts:
    """Paired tensors, less those that a segment has had to run through."""

    def __init__(self, names: "set[str] | dict[str, str]", opened: set[str]) -> None:
        self._names, self._opened = names, opened

    def __contains__(self, name: object) -> bool:
        return name in self._names and name not in self._opened


class Cutter:
    """Cuts two models at one choice of paired tensors."""

    def __init__(self, old: Dataflow, new: Dataflow, pairer: Pairer, pairs: Pairs) -> None:
        self._old, self._new, self._pairer, self._pairs = old, new, pairer, pairs
        self._old_cuts = set(pairs.partner.values())

    def differing(self) -> list[Segment]:
        """The differing segments that the outputs depend on, in the order in which they run."""
        new, pairs = self._new, self._pairs
        segments = []
        seen: set[str] = set()
        pending = []
        for name in new.outputs:
            if pairs.partner.get(name) == name:
                pending.append(name)
            elif name in new.dynamic or not self._pairer.is_same_constant(name):
                segments.append(self._segment(name, name))
                pending += [start for start, _ in segments[-1].starts]
        while pending:
            if (name := pending.pop()) in seen or name not in new.position:
                continue
            seen.add(name)
            if name in pairs.guessed:
                segments.append(self._segment(name, pairs.partner[name]))
                pending += [start for start, _ in segments[-1].starts]
            else:
                pending += [item for item in new.reads[new.position[name]] if item in new.dynamic]
        return sorted(segments, key=lambda segment: new.position.get(segment.end, -1))

    def _segment(self, end: str, old_end: str, through: Collection[str] = ()) -> Segment:
        """Widen both sides until they start from the same tensors, so that probes mean the same."""
        new, old, pairs, old_cuts = self._new, self._old, self._pairs, self._old_cuts
        opened = {end, *through}
        old_opened = {old_end, *(pairs.partner[name] for name in through if name in pairs.partner)}
        for _ in range(_MAX_WIDENINGS):
            nodes, starts = new.behind([end], _Cuts(pairs.partner, opened))
            old_nodes, old_starts = old.behind([old_end], _Cuts(old_cuts, old_opened))
            partners = {pairs.partner[name] for name in starts}
            lonely = (partners ^ old_starts) & old.varying - old.inputs
            if not lonely:
                break
            latest = max(lonely, key=old.position.__getitem__)
            old_opened.add(latest)
            opened.update(name for name in starts if pairs.partner[name] == latest)
        paired = tuple((name, pairs.partner[name]) for name in sorted(starts))
        return Segment(end, old_end, (*nodes,), (*old_nodes,), paired, (*sorted(old_starts),))

    def unchanged_after(self, name: str) -> set[str]:
        """A tensor, and all that is made from it by ops that both models share."""
        pairs, found = self._pairs, [name]
        seen = {name}
        for current in found:
            for index in self._new.readers.get(current, ()):
                outputs = (o for o in self._new.nodes[index].output if o in self._new.varying)
                new = [
                    o
                    for o in outputs
                    if o in pairs.partner and o not in pairs.guessed and o not in seen
                ]
                found += new
                seen.update(new)
        return seen

    def longer(self, segment: Segment) -> Iterator[Segment]:
        """Segments that end at a later tensor, through which all that this one affects must pass.

        They end at the next cut point, and after each op that could cancel a difference.
        """
        new, partner = self._new, self._pairs.partner
        passed, name = {segment.end}, segment.end
        pending: list[int] = []
        is_worth_it = True
        while len(passed) < _MAX_LONGER and new.outputs.keys().isdisjoint(passed - {name}):
            for index in new.readers.get(name, ()):
                if index not in pending and new.varying.intersection(new.nodes[index].output):
                    heapq.heappush(pending, index)
            if name in new.outputs or not pending:
                return
            node = new.nodes[heapq.heappop(pending)]
            name, *others = node.output
            if any(other in new.readers or other in new.outputs for other in others):
                return
            is_worth_it |= node.op_type in FORGETFUL or "Attention" in node.op_type
            if is_worth_it and not pending and name in partner:
                yield self._segment(name, partner[name], passed)
                is_worth_it = False
            passed.add(name)
