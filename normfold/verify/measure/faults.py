"""Tell the segments that have a fault from those whose change a later one undoes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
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
from normfold.verify.measure.inner_layers import InnerLayers
from normfold.verify.measure.losses import Losses
from normfold.verify.pair.side import Segment
from normfold.verify.pair.sides import Sides
from normfold.verify.pair.walk import Changed, Walk

_OUT_OF_RANGE = (noise.OVERFLOW, noise.UNDERFLOW)


class Faults:
    """Of two models on one input. What it learns goes into `changed`, for the next input."""

    def __init__(self, sides: Sides, is_permitted: bool, changed: Changed) -> None:
        self._changed = changed
        self._sides, self._losses = sides, Losses(sides, permitted=is_permitted)
        self._alone, self._inner = Alone(sides, self._losses), InnerLayers(sides, self._losses)
        self._found: dict[Segment, Finding] = {}

    def run(self, *, only_aimed: bool = False, doubts_twins: bool = False) -> list[Finding]:
        (far, doubted, banned), suspects = self._changed, dict[str, Finding]()
        while True:
            walk = Walk(self._sides, self._losses, self._changed)
            if doubts_twins:
                walk.doubt_twins()
            segments = [s for s in walk.cuts.differing() if not only_aimed or _is_aimed(s)]
            found = list(self._compared(segments, walk))
            if fault := self._inner.first_fault(found, walk):
                return [fault, *(item for item in found if item.agrees)]
            doubtful = list(self._changed_on_purpose(found, walk))
            reached = {name for _, reach in doubtful for name in reach}
            further = {name for item in found for name in _masked_scores(item)}
            for item, reach in doubtful:
                # One that follows another may get its real values back once that one is no cut.
                if walk.passes(item.segment.new.end) or reached.isdisjoint(item.segment.new.starts):
                    further |= reach & walk.cuts.partner.keys()
            # Behind a wrong guess all fails, so that says nothing against a close partner.
            close = {name for item, reach in doubtful if not _is_far(item) for name in reach}
            if reached <= far and close <= doubted and further <= banned:
                return list(self._settled(found, walk, suspects))
            far |= reached
            doubted |= close
            banned |= further
            suspects |= {item.segment.new.end: item for item, _ in doubtful}

    def first_aimed(self) -> list[Finding]:
        """Only to name a layer, where the outputs are known to differ."""
        walk = Walk(self._sides, self._losses, self._changed)
        found = self._compared(list(filter(_is_aimed, walk.cuts.differing())), walk)
        return list(islice((item for item in found if not item.agrees), 1))

    def _compared(self, segments: list[Segment], walk: Walk) -> Iterator[Finding]:
        """An op on codes quantizes its input again, and so fails wherever that was clipped."""
        stage, clipped = f"Comparing layers on {self._sides.new.provider}", set[str]()
        for segment in track(segments, stage, self._sides.settings.progress):
            item = self._found.get(segment) or self._alone.compare(segment, walk)
            is_cut = segment.has_fixed_range and not clipped.isdisjoint(segment.new.starts)
            if (layer := item.layer) and not item.agrees and is_cut:
                item = of_layer(replace(layer, cause=noise.CLIPPED, figures="its input is cut"))
            if item.cause == noise.CLIPPED:
                clipped.add(segment.new.end)
            self._found[segment] = item
            yield item

    def _changed_on_purpose(
        self, found: list[Finding], walk: Walk
    ) -> Iterator[tuple[Finding, set[str]]]:
        """With what each reaches. If a tool has changed a tensor, both segments around it fail."""
        failing = [item for item in found if not item.agrees]
        starts = {name for item in failing for name in item.segment.new.starts}
        lossy = [i.segment.new for i in found if i.layer and (i.agrees or i.cause in _OUT_OF_RANGE)]
        # In float32 these would be twins.
        rounding = {o.end for o in lossy if failing and not o.having(Trait.LINEAR | Trait.NORM)}
        averaging = {own.end for own in lossy if failing and own.having(Trait.ATTENTION)}
        for item in (item for item in failing if item.cause not in (*_OUT_OF_RANGE, noise.CLIPPED)):
            end = item.segment.new.end
            reach = walk.cuts.unchanged_after(end, rounding)
            if starts & reach or _is_undone(item, reach, found):
                yield item, reach
                continue
            # A shift that has moved through an attention and a layer leaves both as they were.
            averaged = walk.cuts.unchanged_after(end, rounding | averaging)
            readers = (own for own in lossy if not averaged.isdisjoint(own.starts))
            layers = averaging | {own.end for own in readers if not own.having(Trait.NORM)}
            if starts & (further := walk.cuts.unchanged_after(end, rounding | layers)):
                yield item, further
            elif self._is_needed_as_it_is(reach, found, walk):
                yield item, reach

    def _is_needed_as_it_is(self, reach: set[str], found: list[Finding], walk: Walk) -> bool:
        """Whether a reader does clearly better on the changed values than on the reference's."""
        readers = (i for i in found if i.layer and not reach.isdisjoint(i.segment.new.starts))
        for reader in islice(readers, limits.SMALL_COUNT):
            own = self._sides.new.stretch(reader.segment.new.end, walk.cuts.partner, reach)
            value = own.run({name: walk.value(name) for name in own.starts})
            changed = of_layer(self._losses.at_a_glance(reader.segment, value))
            if changed.error * limits.CLEARLY_MORE < reader.error:
                return True
        return False

    def _settled(
        self, found: list[Finding], walk: Walk, suspects: dict[str, Finding]
    ) -> Iterator[Finding]:
        """What still fails is blamed on the first part of it that is known to differ."""
        differs = False
        for item in found:
            made = [name for node in item.segment.new.nodes for name in node.output]
            if not item.agrees and (not differs or item.cause in _OUT_OF_RANGE):
                item = self._cancelled(item, walk) or item
                differs |= item.comparison.verdict is Verdict.DIFFER
            # If only a probe fails a lossy layer, then what its parts change has been undone.
            is_own = item.agrees or (item.layer and walk.passes(item.segment.new.end))
            yield item if is_own else next(filter(None, map(suspects.get, made)), item)

    def _cancelled(self, own: Finding, walk: Walk) -> Finding | None:
        """By a longer segment without the difference, as a key bias is gone behind a Softmax."""
        if not own.error or not own.is_probed:
            return None
        compare = partial(self._alone.compare, walk=walk, within=own.segment)
        # What only a probe shows, a gate further on may just be closed to.
        is_always = not compare(own.segment, probing=False).agrees
        for longer in islice(walk.cuts.longer(own.segment), None if is_always else 1):
            # Most fail without probes already.
            if not compare(longer, probing=False).agrees or not (found := compare(longer)).agrees:
                continue
            if own.layer and own.cause in _OUT_OF_RANGE:
                return of_layer(own.layer.harmless())  # As in the cube of a Gelu.
            # Noise that drowns a fault has not cancelled it, nor has a range that cuts it off.
            is_sharp = found.is_probed and (is_always or bool(own.layer) or not found.layer)
            if is_sharp and found.error * _least_gain(own.segment, longer) < min(own.error, 1):
                return found
        return None


def _is_far(item: Finding) -> bool:
    return item.layer is not None and item.layer.snr < limits.CLOSE_DB


def _least_gain(segment: Segment, longer: Segment) -> float:
    """That shows an error to be cancelled. A norm of this tensor alone cannot drown it."""
    added = (longer.new.side.nodes[at] for at in {*longer.new.indices} - {*segment.new.indices})
    only_norms = all(Trait.NORM | Trait.LAYOUT | Trait.CAST in table.of(node) for node in added)
    is_alone = longer.new.starts == segment.new.starts
    return limits.CLEARLY_MORE if segment.is_lossy and only_norms and is_alone else limits.FAR_MORE


def _is_undone(scaled: Finding, reach: set[str], found: list[Finding]) -> bool:
    """Norms pass with or without a scale. It is gone if all readers pass far above it."""
    if scaled.cause != noise.WRONG_SCALE:
        return False
    readers = (item.layer for item in found if not reach.isdisjoint(item.segment.new.starts))
    allowed = [10 ** (-layer.limit / 20) for layer in readers if layer]
    return bool(allowed) and max(allowed) * limits.FAR_MORE < min(scaled.error, 1)


def _masked_scores(item: Finding) -> set[str]:
    """How far below zero a mask is filled does not matter, if only a Softmax reads it."""
    worst, flow = item.comparison.worst, item.segment.new.side
    if worst is None or not max(worst.reference, worst.candidate) < -MASKED:
        return set()
    kept = {name for name in flow.varying if Trait.SATURATES not in table.of(flow.maker(name))}
    found = set(flow.reached([item.segment.new.end], lambda _, made: made in kept))
    return found if found.isdisjoint(flow.outputs) else set()


def _is_aimed(segment: Segment) -> bool:
    """Whether a witness may have something new to say about it."""
    reads_inputs = not segment.old.side.inputs.isdisjoint(segment.old.starts)
    return reads_inputs or bool(thresholds.differing(segment))
