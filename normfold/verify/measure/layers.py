"""Run each segment that differs between two models alone."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from normfold.errors import RunError
from normfold.graph import nodes as ops
from normfold.graph.dataflow import Dataflow
from normfold.io import tensors
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import MASKED, Array
from normfold.options import Feeds
from normfold.progress import track
from normfold.records import Comparison, Verdict
from normfold.runners import stepwise
from normfold.runners.model import ModelRunner
from normfold.runners.scratch import fetched
from normfold.verify.inputs import probes, thresholds
from normfold.verify.inputs.thresholds import Threshold
from normfold.verify.measure import metrics, tables, ties
from normfold.verify.measure.padding import Padding
from normfold.verify.measure.pieces import ReferenceFails, compare_pieces
from normfold.verify.outcome import Outcome
from normfold.verify.pair.segments import Cutter, Segment
from normfold.verify.pair.twins import Pairer

_ROUNDS = 6  # Of giving up doubtful cut points; each round runs the new segments.
_CANCELLED = 100  # Times by which an error must shrink in a longer segment to count as cancelled.
_MAX_MASKED = 1000  # Tensors that are followed from a mask to its Softmax.
_PLAIN = ops.ARITHMETIC | ops.COMPARISONS | ops.LAYOUT_OPS | {"Constant", "Where", "Not", "Neg"}
_PLAIN |= {"Abs", "Relu", "Clip", "Min", "Max", "HardSigmoid", "Sigmoid", "Tanh", "Cast"}
_SATURATING = ("Softmax", "Attention", "Exp", "Sigmoid")


class LayerCheck:
    """Compares each segment alone, on the reference's activations for `feeds` and on probes."""

    def __init__(
        self,
        reference: ModelRunner,
        candidate: ModelRunner,
        feeds: Feeds,
        *,
        only_aimed: bool = False,
    ) -> None:
        """`only_aimed` leaves out the segments that a witness has nothing new to say about."""
        self._only_aimed = only_aimed
        self._reference, self._candidate, self._feeds = reference, candidate, feeds
        self._runtime, self._provider = candidate.runtime, candidate.provider
        self._old, self._new = Dataflow(reference.model, feeds), Dataflow(candidate.model, feeds)
        self._pairer = Pairer(self._old, self._new)
        self._results: dict[Segment, Comparison] = {}
        self._failing_inputs: dict[Segment, Feeds] = {}
        self._real: Feeds = {}
        self._signals: dict[Segment, list[str]] = {}  # The inputs that got probes.
        self._preprocessing: set[Segment] = set()  # Those that get pixels as probes.
        # After a run: what a search for witnesses has to go on.
        self.unprobed: list[Threshold] = []
        self.read_inputs: set[str] = set()

    def run(self) -> Outcome:
        try:
            return self._run()
        except RunError as error:
            detail = f"the layers could not be run one by one: {error}"
            found = Comparison("model", "the layers", self._provider, Verdict.INCONCLUSIVE)
            return Outcome([replace(found, detail=detail)])

    def _run(self) -> Outcome:
        if not self._cutter().differing():
            return Outcome()
        self._runtime.settings.progress("Pairing tensors", 0, 1)
        self._pairer.use_samples(dict(self._trace(True, None)), dict(self._trace(False, None)))
        banned: set[str] = set()
        suspects: dict[str, Segment] = {}
        for _ in range(_ROUNDS):
            cutter = self._cutter(banned)
            segments = [s for s in cutter.differing() if not self._only_aimed or self._is_aimed(s)]
            self._check(segments)
            failing = [s for s in segments if self._results[s].verdict is not Verdict.AGREE]
            # If a tool changed a tensor on purpose, the segments on both sides of it fail.
            starts = {name for segment in failing for name, _ in segment.starts}
            reaches = {s: cutter.unchanged_after(s.end) for s in failing}
            doubtful = [s for s in failing if starts & reaches[s] and s.end not in banned]
            masks = {name for s in failing for name in self._masked_scores(s)} - banned
            if not doubtful and not masks:
                break
            banned.update(masks, *(reaches[segment] for segment in doubtful))
            suspects |= {segment.end: segment for segment in doubtful}
        for segment in failing:
            if (longer := self._cancelling(segment, cutter)) is None:
                break  # One fault settles the verdict.
            segments[segments.index(segment)] = longer
        blamed = [self._blamed(segment, suspects) for segment in segments]
        for segment in segments:
            self.unprobed += self._unprobed(segment)
            self.read_inputs.update(self._old.inputs.intersection(segment.old_starts))
        feeds = next((self._failing_inputs[s] for s in blamed if s in self._failing_inputs), None)
        return Outcome([self._described(segment) for segment in blamed], feeds=feeds)

    def _cutter(self, banned: Collection[str] = ()) -> Cutter:
        return Cutter(self._old, self._new, self._pairer, self._pairer.pairs(banned))

    def _is_aimed(self, segment: Segment) -> bool:
        return bool(self._thresholds(segment) or self._old.inputs.intersection(segment.old_starts))

    def _cancelling(self, segment: Segment, cutter: Cutter) -> Segment | None:
        """A longer segment in which the difference is gone, as a key bias is behind a Softmax."""
        error = self._results[segment].error or 0
        if not error or not self._signals[segment]:
            return None
        # What only a probe shows, a gate further on may just be closed to.
        is_always = (
            self._compare(segment, tolerant=False, probing=False)[0].verdict is Verdict.DIFFER
        )
        for longer in islice(cutter.longer(segment), None if is_always else 1):
            if segment in self._preprocessing:
                self._preprocessing.add(longer)
            self._check([longer], tolerant=False)
            result, is_probed = self._results[longer], self._signals[longer]
            if (
                result.verdict is Verdict.AGREE
                and is_probed
                and (result.error or 0) * _CANCELLED < error
            ):
                return longer
        return None

    def _unprobed(self, segment: Segment) -> Iterator[Threshold]:
        """The thresholds in which the sides differ, and that no probe could be aimed at."""
        starts = dict(segment.starts)
        for item in self._thresholds(segment):
            flow, stops = (self._old, segment.old_starts) if item.is_old else (self._new, starts)
            read = (
                {item.operand} if item.operand in stops else flow.behind([item.operand], stops)[1]
            )
            sources = {name if item.is_old else starts.get(name) for name in read}
            is_data = item.operand in flow.varying and not (item.is_on_size or item.is_inner)
            if not is_data or sources.isdisjoint(self._signals[segment]):
                yield item

    def _thresholds(self, segment: Segment) -> list[Threshold]:
        return thresholds.differing(self._old, segment.old_nodes, self._new, segment.nodes)

    def _trace(self, is_old: bool, whole: Collection[str] | None) -> Iterator[tuple[str, Any]]:
        runner, flow = (self._reference, self._old) if is_old else (self._candidate, self._new)
        for found in stepwise.trace(runner.runtime, runner.provider, flow, self._feeds, whole):
            yield from found.items()

    def _masked_scores(self, segment: Segment) -> set[str]:
        """How far below zero a mask is filled does not matter, if only a Softmax reads it."""
        worst, flow = self._results[segment].worst, self._new
        if worst is None or not max(worst.reference, worst.candidate) < -MASKED:
            return set()
        found = [segment.end]
        for name in found:
            readers = (flow.nodes[index] for index in flow.readers.get(name, ()))
            made = (o for node in readers if node.op_type not in _SATURATING for o in node.output)
            found += [o for o in dict.fromkeys(made) if o in flow.varying and o not in found]
            if name in flow.outputs or len(found) > _MAX_MASKED:
                return set()
        return set(found)

    def _check(self, segments: list[Segment], *, tolerant: bool = True) -> None:
        segments = [segment for segment in segments if segment not in self._results]
        wanted = {name for s in segments for name in (*s.old_starts, *dict(s.starts).values())}
        missing = wanted - self._real.keys()
        self._real |= {
            name: self._runtime.scratch.keep_if_large(value)
            for name, value in self._trace(True, missing)
        }
        stage = f"Comparing layers on {self._provider}"
        for segment in track(segments, stage, self._runtime.settings.progress):
            self._results[segment], feeds = self._compare(segment, tolerant=tolerant)
            if self._results[segment].verdict is not Verdict.AGREE:
                self._failing_inputs[segment] = feeds

    def _compare(
        self, segment: Segment, *, tolerant: bool, probing: bool = True
    ) -> tuple[Comparison, Feeds]:
        starts = dict(segment.starts)
        real = {name: self._real[name] for name in (*segment.old_starts, *starts.values())}
        real = {name: fetched(v) for name, v in real.items()}

        def sides(feeds: Feeds) -> tuple[Feeds, Feeds]:
            old = {name: feeds[name] for name in segment.old_starts}
            return old, {name: feeds[partner] for name, partner in starts.items()}

        like = sides(real)
        pieces = (
            self._old.piece(segment.old_nodes, like[0], [segment.old_end]),
            self._new.piece(segment.nodes, like[1], [segment.end]),
        )
        varying = [name for name in real if name in self._old.varying]
        is_aligned = all(
            name in self._old.inputs or (name in like[0] and name in starts.values())
            for name in varying
        )
        signals = [name for name in varying if tensors.is_float(real[name]) and is_aligned]
        fills = any(n < -MASKED for piece in pieces for n in probes.scalars(piece))
        signals = [name for name in signals if not _is_mask(real[name], fills)]
        self._signals[segment] = signals
        subject = Comparison("layer", segment.old_end, self._provider, Verdict.INCONCLUSIVE)
        old_tables = tables.read_by(self._reference, self._old, segment.old_nodes)
        for pair in zip(old_tables, tables.read_by(self._candidate, self._new, segment.nodes)):
            gap, limit = tables.changed_rows(*pair)
            if gap.error > limit:
                return metrics.judge(subject, gap, limit), {}
        probed = [real, *(self._probes(segment, real, pieces) if probing else ())]
        flipped = [
            sample | {name: np.asarray(~real[name])}
            for name in sorted(_conditions(pieces[0]).intersection(starts.values()))
            for sample in probed
        ]
        noise_at = 1 if signals else None
        failure = None
        attempts = [[*probed, *flipped], probed, [real]] if flipped else [probed, [real]]
        for samples in attempts:
            old, new = zip(*map(sides, samples))
            try:
                result, feeds = compare_pieces(
                    (self._reference.of(pieces[0]), self._candidate.of(pieces[1])),
                    ([*old], [*new]),
                    subject,
                    noise_at,
                    tolerance=self._runtime.settings.tolerance if tolerant else None,
                    blanked=partial(self._blanked, segment),
                )
                return self._with_witness(result, feeds, real), feeds
            except ReferenceFails as error:  # Perhaps it refuses only what was made up.
                failure = error
        return replace(subject, detail=str(failure)), like[0]

    def _probes(
        self, segment: Segment, real: Feeds, pieces: tuple[StoredModel, StoredModel]
    ) -> list[Feeds]:
        settings, signals = self._runtime.settings, self._signals[segment]
        differing = [item for item in self._thresholds(segment) if not item.is_on_size]
        limits = [item.limit for item in differing]
        found = probes.probes(real, signals, pieces, settings.seed)
        found += probes.aimed(real, signals, limits, settings.seed)
        if self._is_preprocessing(segment, real):
            self._preprocessing.add(segment)
        if segment in self._preprocessing:
            sides = (
                {item.limit for item in differing if item.is_old == old} for old in (True, False)
            )
            found += probes.as_given(real, signals, set.intersection(*sides), settings.seed)
        for name in signals:
            if ends := settings.ranges.get(name) or probes.bounds(name, self._old):
                for feeds in found:
                    feeds[name] = np.asarray(np.clip(feeds[name], *ends), feeds[name].dtype)
        return found

    def _is_preprocessing(self, segment: Segment, real: Feeds) -> bool:
        """Whether it only shifts, scales and cuts the model's float32 inputs."""
        signals = self._signals[segment]
        is_first = all(n in self._old.inputs and real[n].dtype == np.float32 for n in signals)
        sides = (self._old, segment.old_nodes), (self._new, segment.nodes)
        kinds = {flow.nodes[index].op_type for flow, indices in sides for index in indices}
        return bool(signals) and is_first and kinds <= _PLAIN

    def _with_witness(self, result: Comparison, feeds: Feeds, real: Feeds) -> Comparison:
        made = [name for name, value in feeds.items() if value is not real[name]][:2]
        spans = (
            f"'{name}' from {float(feeds[name].min()):.3g} to {float(feeds[name].max()):.3g}"
            for name in made
            if feeds[name].size
        )
        if result.verdict is not Verdict.DIFFER or not (shown := " and ".join(spans)):
            return result
        return replace(result, detail=metrics.joined(result.detail, f"with {shown}"))

    @cached_property
    def _padding(self) -> Padding | None:
        found = Padding.suspected(self._old, self._feeds)
        return found if found and found.is_real(self._reference, self._feeds) else None

    @cached_property
    def _lists(self) -> set[str]:
        return ties.lists(self._new)

    def _blanked(self, segment: Segment, expected: Any, actual: Any) -> Any:
        if segment.end in self._lists:
            return ties.in_order(expected, actual)
        return self._padding.blanked(expected, actual) if self._padding else actual

    def _blamed(self, segment: Segment, suspects: dict[str, Segment]) -> Segment:
        """For a failing segment, the first part of it that is known to differ."""
        if self._results[segment].verdict is Verdict.AGREE:
            return segment
        made = (name for index in segment.nodes for name in self._new.nodes[index].output)
        return next((suspects[name] for name in made if name in suspects), segment)

    def _described(self, segment: Segment) -> Comparison:
        result = self._results[segment]
        nodes = [self._new.nodes[index] for index in segment.nodes]
        nodes = [node for node in nodes if self._new.varying.intersection(node.output)]
        if result.verdict is Verdict.AGREE or not nodes:
            return result
        nodes = [node for node in nodes if node.op_type != "Cast"] or nodes
        made = ", ".join(f"{node.op_type} '{node.name or node.output[0]}'" for node in nodes[:3])
        return replace(result, detail=metrics.joined(result.detail, f"in the candidate: {made}"))


def _conditions(piece: StoredModel) -> set[str]:
    """Flipping these runs the branches that the real inputs do not take."""
    return {node.input[0] for node in piece.proto.graph.node if node.op_type == "If"}


def _is_mask(array: Array, is_near_a_fill: bool) -> bool:
    values = array.reshape(-1)[:: max(1, array.size // 4096)]
    if not array.any():
        return is_near_a_fill
    return bool(np.abs(values).max() > MASKED or (tensors.looks_exact(values) and values.any()))
