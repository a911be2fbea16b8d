"""Cut two models where they hold the same values, into the segments that differ."""

import heapq
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterator

from normfold.ops import table
from normfold.ops.record import Trait
from normfold.verify import limits
from normfold.verify.pair.sides import Segment, Sides


class _Without:
    """Paired tensors, less those that a segment has had to run through."""

    def __init__(self, names: Container[str], opened: Container[str]) -> None:
        self._names, self._opened = names, opened

    def __contains__(self, name: object) -> bool:
        return name in self._names and name not in self._opened


class Cuts:
    """The paired tensors, from the candidate's names to the reference's."""

    def __init__(self, sides: Sides, is_lossy: Callable[[Segment], bool]) -> None:
        self._old, self._new, self._twins, self._is_lossy = (
            sides.old,
            sides.new,
            sides.twins,
            is_lossy,
        )
        self.partner = {name: name for name in sides.feeds}
        self.guessed: set[str] = set()  # Paired by value. All others are made by twins.
        self._old_cuts = Counter(self.partner.values())

    def pair(self, name: str, partner: str) -> None:
        self.partner[name] = partner
        self._old_cuts[partner] += 1

    def unpair(self, name: str) -> None:
        self.guessed.discard(name)
        if (partner := self.partner.pop(name, None)) is not None:
            self._old_cuts[partner] -= 1
            if not self._old_cuts[partner]:
                del self._old_cuts[partner]

    def between(
        self, end: str, old_end: str, through: Container[str] = (), old_through: Container[str] = ()
    ) -> Segment:
        """From the nearest cuts. The reference has no nodes in it if it ends at one of them."""
        nodes, starts = self._new.behind([end], _Without(self.partner, through))
        paired = tuple((name, self.partner[name]) for name in sorted(starts))
        if any(partner == old_end for _, partner in paired):
            return Segment(end, old_end, (*nodes,), (), paired, (old_end,))
        old_nodes, old_starts = self._old.behind([old_end], _Without(self._old_cuts, old_through))
        return Segment(end, old_end, (*nodes,), (*old_nodes,), paired, (*sorted(old_starts),))

    def differing(self) -> list[Segment]:
        """The differing segments that the outputs depend on, in the order in which they run."""
        new, segments, seen = self._new, [], set[str]()
        pending = []
        for name in new.outputs:
            if self.partner.get(name) == name:
                pending.append(name)
            elif name in new.dynamic or not self._twins.is_same_constant(name, name):
                segments.append(self._aligned(name, name))
                pending += [start for start, _ in segments[-1].starts]
        while pending:
            if (name := pending.pop()) in seen or name not in new.position:
                continue
            seen.add(name)
            if name in self.guessed:
                segments.append(self._aligned(name, self.partner[name]))
                pending += [start for start, _ in segments[-1].starts]
            else:
                pending += [item for item in new.reads[new.position[name]] if item in new.dynamic]
        return sorted(segments, key=lambda segment: new.position.get(segment.end, -1))

    def _aligned(self, end: str, old_end: str, through: Collection[str] = ()) -> Segment:
        """Widen both sides until they start from the same tensors, so that probes mean the same.

        A lossy layer stays alone, as its noise would hide a fault of its neighbour.
        """
        old, opened = self._old, set(through)
        old_opened = {self.partner[name] for name in through if name in self.partner}
        segment = self.between(end, old_end, opened, old_opened)
        for _ in range(0 if self._is_lossy(segment) else limits.REACH):
            partners = {partner for _, partner in segment.starts}
            lonely = partners ^ set(segment.old_starts) | partners & {old_end}
            if not (lonely := (lonely & old.varying) - old.inputs):
                break
            latest = max(lonely, key=old.position.__getitem__)
            old_opened.add(latest)
            opened.update(name for name, partner in segment.starts if partner == latest)
            if self._is_lossy(wider := self.between(end, old_end, opened, old_opened)):
                break
            segment = wider
        return segment

    def unchanged_after(self, name: str, passing: set[str]) -> set[str]:
        """A tensor and all that is made from it, up to the layers that are not `passing` it on."""
        kept = self._new.varying - (self.guessed - passing)
        return set(self._new.reached([name], lambda _, made: made in kept))

    def longer(self, segment: Segment) -> Iterator[Segment]:
        """Segments that end at a later tensor, through which all that this one affects must pass.

        They end at the next cut, and after each op that could cancel a difference.
        """
        new, passed, name = self._new, {segment.end}, segment.end
        pending: list[int] = []
        is_worth_it = True
        while len(passed) < limits.REACH and new.outputs.keys().isdisjoint(passed - {name}):
            for index in new.readers.get(name, ()):
                if index not in pending and new.varying.intersection(new.nodes[index].output):
                    heapq.heappush(pending, index)
            if name in new.outputs or not pending:
                return
            node = new.nodes[heapq.heappop(pending)]
            name, *others = node.output
            if any(other in new.readers or other in new.outputs for other in others):
                return
            is_worth_it |= Trait.FORGETS in table.of(node) or table.of(node).bounds is not None
            if is_worth_it and not pending and name in self.partner:
                yield self._aligned(name, self.partner[name], passed)
                is_worth_it = False
            passed.add(name)
