"""Judge each segment in which two models differ, and tell a fault from a change that is undone."""

from dataclasses import dataclass, field, replace
from itertools import islice

from normfold.errors import RunError
from normfold.graph import ifs
from normfold.io.tensors import MASKED
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.progress import track
from normfold.records import Comparison, Verdict
from normfold.runners.model import ModelRunner
from normfold.verify import explain, limits
from normfold.verify.inputs.thresholds import Threshold
from normfold.verify.measure import noise
from normfold.verify.measure.alone import Alone, Finding
from normfold.verify.measure.losses import Losses
from normfold.verify.measure.padding import Padding
from normfold.verify.outcome import Outcome
from normfold.verify.pair import branches
from normfold.verify.pair.sides import Segment, Sides
from normfold.verify.pair.walk import Walk

_OUT_OF_RANGE = (noise.OVERFLOW, noise.UNDERFLOW)


@dataclass
class LayerCheck:
    """With `is_lossy`, layers may have other number formats, whose loss may be `is_permitted`."""

    runners: tuple[ModelRunner, ModelRunner]
    is_lossy: bool
    is_permitted: bool
    # After a run: what a search for witnesses has to go on.
    unprobed: list[Threshold] = field(default_factory=list)
    read_inputs: set[str] = field(default_factory=set)

    def run(self, feeds: Feeds, others: list[Feeds], *, doubts_twins: bool = False) -> Outcome:
        """The `others` are tried for the branches that `feeds` do not take."""
        reference, provider = self.runners[0], self.runners[1].provider
        outcome, doubts = Outcome(), Outcome()
        try:
            choices = self._branches(feeds)
            found = self._along(choices, feeds).run(doubts_twins=doubts_twins)
        except RunError as error:
            detail = f"the layers could not be run one by one: {error}"
            return Outcome(
                [Comparison("model", "the layers", provider, Verdict.INCONCLUSIVE, detail=detail)]
            )
        for at, node in enumerate(branches.with_layers(reference.model)[: len(choices)]):
            flipped = (*choices[:at], not choices[at], *choices[at + 1 :])
            taking = (other for other in others if self._branches(other) == flipped)
            try:
                found += self._along(flipped, next(taking, feeds)).run()
            except RunError:
                detail = f"no input takes the other branch of '{node.output[0]}'; try --inputs"
                if ifs.has_weights(node):  # Others mostly mend shapes that are not there.
                    doubts.stop(provider, Verdict.INCONCLUSIVE, detail)
        self.unprobed = [item for finding in found for item in finding.unprobed]
        self.read_inputs = {name for finding in found for name in finding.read_inputs}
        outcome = explain.of_layers(found)
        outcome.add(doubts)
        return outcome

    def aimed(self, feeds: Feeds) -> Outcome:
        """Only the segments that a witness has something new to say about."""
        try:
            return explain.of_layers(self._along(self._branches(feeds), feeds).run(only_aimed=True))
        except RunError:  # The candidate refuses this input, which its outputs show.
            return Outcome()

    def _branches(self, feeds: Feeds) -> branches.Choices:
        """Those that both models take. An exact If is judged whole, on both of its branches."""
        if not self.is_lossy or not branches.with_layers(self.runners[0].model):
            return ()
        old, new = (branches.taken(runner, feeds) for runner in self.runners)
        return old if old == new else ()

    def _along(self, choices: branches.Choices, feeds: Feeds) -> "_Segments":
        old, new = (side.of(branches.inlined(side.model, choices)) for side in self.runners)
        sides = Sides((old, new), feeds, lossy=self.is_lossy)
        return _Segments(sides, Padding(sides.reference, sides.old, feeds), self.is_permitted)


class _Segments:
    """Of two models on one input."""

    def __init__(self, sides: Sides, padding: Padding, is_permitted: bool) -> None:
        self._sides, self._losses = sides, Losses(sides, padding, permitted=is_permitted)
        self._alone = Alone(sides, self._losses, padding)
        self._found: dict[Segment, Finding] = {}

    def run(self, *, only_aimed: bool = False, doubts_twins: bool = False) -> list[Finding]:
        doubts: dict[str, bool] = {}
        suspects: dict[str, Segment] = {}
        while True:  # Doubts only grow.
            walk = Walk(self._sides, self._losses, doubts)
            if doubts_twins:
                walk.doubt_twins()
            segments = [
                s for s in walk.cuts.differing() if not only_aimed or self._alone.is_aimed(s)
            ]
            stage = f"Comparing layers on {self._sides.candidate.provider}"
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
                if walk.passes(s.end) or reached.isdisjoint(dict(s.starts))
            )
            banned = set[str]().union(*firsts, *map(self._masked_scores, failing))
            further = dict.fromkeys(reached, True) | doubts | dict.fromkeys(banned, False)
            if further == doubts:
                break
            doubts = further
            suspects |= {segment.end: segment for segment in doubtful}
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
            layer, starts = self._found[segment].layer, dict(segment.starts)
            if layer and self._losses.has_fixed_range(segment) and not clipped.isdisjoint(starts):
                layer = replace(layer, cause=noise.CLIPPED, figures="its input is cut")
                self._found[segment] = self._alone.of_layer(layer)
            if layer and layer.cause == noise.CLIPPED:
                clipped.add(segment.end)

    def _changed_on_purpose(
        self, failing: list[Segment], segments: list[Segment], walk: Walk
    ) -> dict[Segment, set[str]]:
        """With what each reaches. If a tool has changed a tensor, both segments around it fail."""
        starts = {name for segment in failing for name, _ in segment.starts}
        accidents = (*_OUT_OF_RANGE, noise.CLIPPED)
        failing = [segment for segment in failing if self._found[segment].cause not in accidents]
        nodes = self._sides.new.nodes
        rounding = {  # In float32 these would be twins.
            segment.end
            for segment in (segments if failing else ())
            if self._found[segment].layer
            and (self._found[segment].agrees or self._found[segment].cause in _OUT_OF_RANGE)
            and not any(Trait.LINEAR | Trait.NORM in table.of(nodes[at]) for at in segment.nodes)
        }
        reaches = {s: walk.cuts.unchanged_after(s.end, rounding) for s in failing}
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
        readers = (self._found[s].layer for s in segments if not reach.isdisjoint(dict(s.starts)))
        allowed = [10 ** (-layer.limit / 20) for layer in readers if layer]
        return bool(allowed) and max(allowed) * limits.FAR_MORE < min(own.error, 1)

    def _masked_scores(self, segment: Segment) -> set[str]:
        """How far below zero a mask is filled does not matter, if only a Softmax reads it."""
        worst, flow = self._found[segment].comparison.worst, self._sides.new
        if worst is None or not max(worst.reference, worst.candidate) < -MASKED:
            return set()
        found = {segment.end}
        for name in (pending := [segment.end]):
            if name in flow.outputs:
                return set()
            readers = (flow.nodes[index] for index in flow.readers.get(name, ()))
            made = {o for n in readers if Trait.SATURATES not in table.of(n) for o in n.output}
            pending += made & flow.varying - found
            found |= made & flow.varying
        return found

    def _cancelled(self, segment: Segment, walk: Walk) -> Finding | None:
        """By a longer segment without the difference, as a key bias is gone behind a Softmax."""
        own = self._found[segment]
        if not own.error or not own.is_probed:
            return None
        # What only a probe shows, a gate further on may just be closed to.
        is_always = not self._alone.compare(segment, walk, within=segment, probing=False).agrees
        for longer in islice(walk.cuts.longer(segment), None if is_always else 1):
            found = self._alone.compare(longer, walk, within=segment)
            if found.agrees and own.layer and own.cause in _OUT_OF_RANGE:
                return self._alone.of_layer(own.layer.harmless())  # As in the cube of a Gelu.
            # Noise that drowns a fault has not cancelled it, nor has a range that cuts it off.
            is_sharp = found.is_probed and (is_always or bool(own.layer) or not found.layer)
            if found.agrees and is_sharp and found.error * limits.FAR_MORE < min(own.error, 1):
                return found
        return None

    def _blamed(self, segment: Segment, suspects: dict[str, Segment]) -> Finding:
        """For a failing segment, the first part of it that is known to differ."""
        found = self._found[segment]
        made = (name for index in segment.nodes for name in self._sides.new.nodes[index].output)
        first = (self._found[suspects[name]] for name in made if name in suspects)
        return found if found.agrees else replace(next(first, found))
