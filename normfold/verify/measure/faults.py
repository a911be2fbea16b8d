"""Tell the segments that have a fault from those whose change a later one undoes."""

from dataclasses import replace
from itertools import islice

from normfold.io.tensors import MASKED
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.progress import track
from normfold.records import Verdict
from normfold.verify import limits
from normfold.verify.inputs import thresholds
from normfold.verify.measure import noise
from normfold.verify.measure.alone import Alone, Finding, of_layer
from normfold.verify.measure.losses import Losses
from normfold.verify.pair.side import Segment
from normfold.verify.pair.sides import Sides
from normfold.verify.pair.walk import Walk

_OUT_OF_RANGE = (noise.OVERFLOW, noise.UNDERFLOW)


class Faults:
    """Of two models on one input."""

    def __init__(self, sides: Sides, is_permitted: bool) -> None:
        self._sides, self._losses = sides, Losses(sides, permitted=is_permitted)
        self._alone = Alone(sides, self._losses)
        self._found: dict[Segment, Finding] = {}

    def run(self, *, only_aimed: bool = False, doubts_twins: bool = False) -> list[Finding]:
        doubted, banned = set[str](), set[str]()
        suspects: dict[str, Segment] = {}
        while True:  # Both sets only grow.
            walk = Walk(self._sides, self._losses, doubted, banned)
            if doubts_twins:
                walk.doubt_twins()
            segments = [s for s in walk.cuts.differing() if not only_aimed or _is_aimed(s)]
            stage = f"Comparing layers on {self._sides.new.provider}"
            for segment in track(segments, stage, self._sides.settings.progress):
                if segment not in self._found:
                    self._found[segment] = self._alone.compare(segment, walk)
            failing = [segment for segment in segments if not self._found[segment].agrees]
            self._pass_clipping_on(failing)
            doubtful = self._changed_on_purpose(failing, segments, walk)
            reached = set[str]().union(*doubtful.values())
            # One that follows another may get its real values back once that one is no cut.
            firsts = (
                own
                for s, own in doubtful.items()
                if walk.passes(s.new.end) or reached.isdisjoint(s.new.starts)
            )
            further = set[str]().union(*firsts, *map(self._masked_scores, failing))
            if reached <= doubted and further <= banned:
                break
            doubted, banned = doubted | reached, banned | further
            suspects |= {segment.new.end: segment for segment in doubtful}
        is_settled = False
        for segment in failing:
            if not is_settled or self._found[segment].cause in _OUT_OF_RANGE:
                self._found[segment] = self._cancelled(segment, walk) or self._found[segment]
                is_settled |= self._found[segment].comparison.verdict is Verdict.DIFFER
        return [self._blamed(segment, suspects) for segment in segments]

    def _pass_clipping_on(self, failing: list[Segment]) -> None:
        """An op on codes quantizes its input again, and so fails wherever that was clipped."""
        clipped = set[str]()
        for segment in failing:
            layer, starts = self._found[segment].layer, segment.new.starts
            if layer and segment.has_fixed_range and not clipped.isdisjoint(starts):
                layer = replace(layer, cause=noise.CLIPPED, figures="its input is cut")
                self._found[segment] = of_layer(layer)
            if layer and layer.cause == noise.CLIPPED:
                clipped.add(segment.new.end)

    def _changed_on_purpose(
        self, failing: list[Segment], segments: list[Segment], walk: Walk
    ) -> dict[Segment, set[str]]:
        """With what each reaches. If a tool has changed a tensor, both segments around it fail."""
        starts = {name for segment in failing for name in segment.new.starts}
        accidents = (*_OUT_OF_RANGE, noise.CLIPPED)
        failing = [segment for segment in failing if self._found[segment].cause not in accidents]
        rounding = {  # In float32 these would be twins.
            segment.new.end
            for segment in (segments if failing else ())
            if self._found[segment].layer
            and (self._found[segment].agrees or self._found[segment].cause in _OUT_OF_RANGE)
            and not segment.new.having(Trait.LINEAR | Trait.NORM)
        }
        reaches = {s: walk.cuts.unchanged_after(s.new.end, rounding) for s in failing}
        return {
            segment: reach
            for segment, reach in reaches.items()
            if starts & reach or self._may_be_rescaled(segment, reach, segments)
        }

    def _may_be_rescaled(self, segment: Segment, reach: set[str], segments: list[Segment]) -> bool:
        """Norms pass with or without a scale. It is gone if all readers pass far above it."""
        own = self._found[segment]
        if own.cause != noise.WRONG_SCALE:
            return False
        readers = (self._found[s].layer for s in segments if not reach.isdisjoint(s.new.starts))
        allowed = [10 ** (-layer.limit / 20) for layer in readers if layer]
        return bool(allowed) and max(allowed) * limits.FAR_MORE < min(own.error, 1)

    def _masked_scores(self, segment: Segment) -> set[str]:
        """How far below zero a mask is filled does not matter, if only a Softmax reads it."""
        worst, flow = self._found[segment].comparison.worst, self._sides.new
        if worst is None or not max(worst.reference, worst.candidate) < -MASKED:
            return set()
        kept = {n for n in flow.varying if Trait.SATURATES not in table.of(flow.maker(n))}
        found = set(flow.reached([segment.new.end], lambda _, made: made in kept))
        return found if found.isdisjoint(flow.outputs) else set()

    def _cancelled(self, segment: Segment, walk: Walk) -> Finding | None:
        """By a longer segment without the difference, as a key bias is gone behind a Softmax."""
        own = self._found[segment]
        if not own.error or not own.is_probed:
            return None
        # What only a probe shows, a gate further on may just be closed to.
        is_always = not self._alone.compare(segment, walk, within=segment, probing=False).agrees
        for longer in islice(walk.cuts.longer(segment), None if is_always else 1):
            found = self._alone.compare(longer, walk, within=segment, probing=False)
            if found.agrees:  # Most fail without probes already.
                found = self._alone.compare(longer, walk, within=segment)
            if found.agrees and own.layer and own.cause in _OUT_OF_RANGE:
                return of_layer(own.layer.harmless())  # As in the cube of a Gelu.
            # Noise that drowns a fault has not cancelled it, nor has a range that cuts it off.
            is_sharp = found.is_probed and (is_always or bool(own.layer) or not found.layer)
            if found.agrees and is_sharp and found.error * limits.FAR_MORE < min(own.error, 1):
                return found
        return None

    def _blamed(self, segment: Segment, suspects: dict[str, Segment]) -> Finding:
        """For a failing segment, the first part of it that is known to differ."""
        found = self._found[segment]
        made = (name for node in segment.new.nodes for name in node.output)
        first = (self._found[suspects[name]] for name in made if name in suspects)
        return found if found.agrees else next(first, found)


def _is_aimed(segment: Segment) -> bool:
    """Whether a witness may have something new to say about it."""
    reads_inputs = not segment.old.side.inputs.isdisjoint(segment.old.starts)
    return reads_inputs or bool(thresholds.differing(segment))
