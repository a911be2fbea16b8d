"""Cut two models where they hold the same values, into the segments that differ."""

import heapq
from collections import Counter
from collections.abc import Collection, Container, Iterator

from normfold.ops import table
from normfold.ops.record import Trait
from normfold.verify import limits
from normfold.verify.pair.side import Segment, Stretch
from normfold.verify.pair.sides import Sides


class Cuts:
    """The paired tensors, from the candidate's names to the reference's."""

    def __init__(self, sides: Sides) -> None:
        self._sides, self._old, self._new = sides, sides.old, sides.new
        self.partner = {name: name for name in sides.new.inputs}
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
        new = self._new.stretch(end, self.partner, through)
        partners = tuple(self.partner[name] for name in new.starts)
        if old_end in partners:
            old = Stretch(self._old, old_end, (), (old_end,))
        else:
            old = self._old.stretch(old_end, self._old_cuts, old_through)
        return Segment(old, new, partners, self._sides.format(old, new))

    def differing(self) -> list[Segment]:
        """The differing segments that the outputs depend on, in the order in which they run."""
        new, is_same = self._new, self._sides.is_same_constant
        segments, seen = [], set[str]()
        pending = [n for n in new.outputs if n in new.dynamic or not is_same(n, n)]
        while pending:
            if (name := pending.pop()) in seen:
                continue
            seen.add(name)
            partner = name if name in new.outputs else self.partner[name]
            if name in self.guessed or self.partner.get(name) != partner:
                segments.append(self._aligned(name, partner))
                pending += segments[-1].new.starts
            elif name in new.position:
                pending += [item for item in new.reads[new.position[name]] if item in new.dynamic]
        return sorted(segments, key=lambda segment: new.position.get(segment.new.end, -1))

    def _aligned(self, end: str, old_end: str, through: Collection[str] = ()) -> Segment:
        """Widen both sides until they start from the same tensors, so that probes mean the same.

        A lossy layer stays alone, as its noise would hide a fault of its neighbour.
        """
        old, opened = self._old, set(through)
        old_opened = {self.partner[name] for name in through if name in self.partner}
        segment = self.between(end, old_end, opened, old_opened)
        for _ in range(0 if segment.is_lossy else limits.REACH):
            partners = set(segment.partners)
            lonely = partners ^ set(segment.old.starts) | partners & {old_end}
            if not (lonely := (lonely & old.varying) - old.inputs):
                break
            latest = max(lonely, key=old.position.__getitem__)
            old_opened.add(latest)
            opened.update(name for name in segment.new.starts if self.partner[name] == latest)
            if (wider := self.between(end, old_end, opened, old_opened)).is_lossy:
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
        new, passed, name = self._new, {segment.new.end}, segment.new.end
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
