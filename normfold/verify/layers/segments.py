"""Cut two models where they hold the same values, and run each differing segment alone."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from normfold.errors import RunError
from normfold.graph.dataflow import Dataflow
from normfold.io import tensors
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import Array
from normfold.options import Feeds
from normfold.progress import track
from normfold.records import Comparison, Verdict
from normfold.runners import stepwise
from normfold.runners.model import ModelRunner
from normfold.verify import metrics, probes
from normfold.verify.layers import tables
from normfold.verify.layers.pairing import Pairer, Pairs
from normfold.verify.outcome import Outcome
from normfold.verify.pieces import ReferenceFails, compare_pieces

_ROUNDS = 6  # Of giving up doubtful cut points; each round runs the new segments.
_MAX_WIDENINGS = 48  # Steps by which a segment may grow to start from common tensors.
_MAX_MASKED = 1000  # Tensors that are followed from a mask to its Softmax.
_SATURATING = ("Softmax", "Attention", "Exp", "Sigmoid")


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


class LayerCheck:
    """Compares each segment alone, on the reference's activations for `feeds` and on probes."""

    def __init__(self, reference: ModelRunner, candidate: ModelRunner, feeds: Feeds) -> None:
        self._reference, self._candidate, self._feeds = reference, candidate, feeds
        self._runtime, self._provider = candidate.runtime, candidate.provider
        self._old, self._new = Dataflow(reference.model, feeds), Dataflow(candidate.model, feeds)
        self._pairer = Pairer(self._old, self._new)
        self._results: dict[Segment, Comparison] = {}
        self._failing_inputs: dict[Segment, Feeds] = {}
        self._real: Feeds = {}

    def run(self) -> Outcome:
        try:
            return self._run()
        except RunError as error:
            detail = f"the layers could not be run one by one: {error}"
            found = Comparison("model", "the layers", self._provider, Verdict.INCONCLUSIVE)
            return Outcome([replace(found, detail=detail)])

    def _run(self) -> Outcome:
        if not self._segments(self._pairer.pairs()):
            return Outcome()
        self._runtime.settings.progress("Pairing tensors", 0, 1)
        self._pairer.use_samples(dict(self._trace(True, None)), dict(self._trace(False, None)))
        banned: set[str] = set()
        suspects: dict[str, str] = {}
        for _ in range(_ROUNDS):
            pairs = self._pairer.pairs(banned)
            segments = self._segments(pairs)
            self._check([segment for segment in segments if segment not in self._results])
            failing = [s for s in segments if self._results[s].verdict is not Verdict.AGREE]
            # If a tool changed a tensor on purpose, the segments on both sides of it fail.
            starts = {name for segment in failing for name, _ in segment.starts}
            reaches = {s: self._unchanged_after(s.end, pairs) for s in failing}
            doubtful = [s for s in failing if starts & reaches[s] and s.end not in banned]
            masks = {name for s in failing for name in self._masked_scores(s)} - banned
            if not doubtful and not masks:
                break
            banned.update(masks, *(reaches[segment] for segment in doubtful))
            suspects |= {segment.end: segment.old_end for segment in doubtful}
        comparisons = [self._named(segment, suspects) for segment in segments]
        return Outcome(comparisons, feeds=self._failing_inputs[failing[0]] if failing else None)

    def _trace(self, is_old: bool, whole: Collection[str] | None) -> Iterator[tuple[str, Any]]:
        runner, flow = (self._reference, self._old) if is_old else (self._candidate, self._new)
        for found in stepwise.trace(runner.runtime, runner.provider, flow, self._feeds, whole):
            yield from found.items()

    def _segments(self, pairs: Pairs) -> list[Segment]:
        """The differing segments that the outputs depend on, in the order in which they run."""
        new, old_cuts = self._new, set(pairs.partner.values())
        segments = []
        seen: set[str] = set()
        pending = []
        for name in new.outputs:
            if pairs.partner.get(name) == name:
                pending.append(name)
            elif name in new.dynamic or not self._pairer.is_same_constant(name):
                segments.append(self._segment(name, name, pairs, old_cuts))
                pending += [start for start, _ in segments[-1].starts]
        while pending:
            if (name := pending.pop()) in seen or name not in new.position:
                continue
            seen.add(name)
            if name in pairs.guessed:
                segments.append(self._segment(name, pairs.partner[name], pairs, old_cuts))
                pending += [start for start, _ in segments[-1].starts]
            else:
                pending += [item for item in new.reads[new.position[name]] if item in new.dynamic]
        return sorted(segments, key=lambda segment: new.position.get(segment.end, -1))

    def _segment(self, end: str, old_end: str, pairs: Pairs, old_cuts: set[str]) -> Segment:
        """Widen both sides until they start from the same tensors, so that probes mean the same."""
        new, old = self._new, self._old
        opened, old_opened = {end}, {old_end}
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

    def _unchanged_after(self, name: str, pairs: Pairs) -> set[str]:
        """A tensor, and all that is made from it by ops that both models share."""
        found = [name]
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

    def _masked_scores(self, segment: Segment) -> set[str]:
        """How far below zero a mask is filled does not matter, if only a Softmax reads it."""
        worst, flow = self._results[segment].worst, self._new
        if worst is None or not max(worst.reference, worst.candidate) < -metrics.MASKED:
            return set()
        found = [segment.end]
        for name in found:
            readers = (flow.nodes[index] for index in flow.readers.get(name, ()))
            made = (o for node in readers if node.op_type not in _SATURATING for o in node.output)
            found += [o for o in dict.fromkeys(made) if o in flow.varying and o not in found]
            if name in flow.outputs or len(found) > _MAX_MASKED:
                return set()
        return set(found)

    def _check(self, segments: list[Segment]) -> None:
        wanted = {name for s in segments for name in (*s.old_starts, *dict(s.starts).values())}
        missing = wanted - self._real.keys()
        self._real |= {name: self._stored(value) for name, value in self._trace(True, missing)}
        stage = f"Comparing layers on {self._provider}"
        for segment in track(segments, stage, self._runtime.settings.progress):
            self._results[segment], feeds = self._compare(segment)
            if self._results[segment].verdict is not Verdict.AGREE:
                self._failing_inputs[segment] = feeds

    def _stored(self, value: object) -> object:
        if not isinstance(value, np.ndarray) or value.nbytes < 1 << 16 or value.dtype.kind != "f":
            return value
        return self._runtime.scratch.keep(value)

    def _compare(self, segment: Segment) -> tuple[Comparison, Feeds]:
        starts = dict(segment.starts)
        real = {name: self._real[name] for name in (*segment.old_starts, *starts.values())}
        real = {name: np.load(v) if isinstance(v, Path) else v for name, v in real.items()}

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
        fills = any(n < -metrics.MASKED for piece in pieces for n in probes.scalars(piece))
        signals = [name for name in signals if not _is_mask(real[name], fills)]
        subject = Comparison("layer", segment.old_end, self._provider, Verdict.INCONCLUSIVE)
        old_tables = tables.read_by(self._old, segment.old_nodes)
        for pair in zip(old_tables, tables.read_by(self._new, segment.nodes)):
            gap, limit = tables.changed_rows(*pair)
            if gap.error > limit:
                return metrics.judge(subject, gap, limit), {}
        probed = [real, *probes.probes(real, signals, pieces, self._runtime.settings.seed)]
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
                return compare_pieces(
                    (self._reference.of(pieces[0]), self._candidate.of(pieces[1])),
                    ([*old], [*new]),
                    subject,
                    noise_at,
                )
            except ReferenceFails as error:  # Perhaps it refuses only what was made up.
                failure = error
        return replace(subject, detail=str(failure)), like[0]

    def _named(self, segment: Segment, suspects: dict[str, str]) -> Comparison:
        """A failure, named after the first thing in its segment that is known to differ."""
        result = self._results[segment]
        nodes = [self._new.nodes[index] for index in segment.nodes]
        nodes = [node for node in nodes if self._new.varying.intersection(node.output)]
        if result.verdict is Verdict.AGREE or not nodes:
            return result
        first = next((node for node in nodes if node.output[0] in suspects), None)
        name = result.name if first is None else suspects[first.output[0]]
        blamed = [first] if first else nodes[:3]
        made = ", ".join(f"{node.op_type} '{node.name or node.output[0]}'" for node in blamed)
        detail = "; ".join(filter(None, (result.detail, f"in the candidate: {made}")))
        return replace(result, name=name, detail=detail)


def _conditions(piece: StoredModel) -> set[str]:
    """Flipping these runs the branches that the real inputs do not take."""
    return {node.input[0] for node in piece.proto.graph.node if node.op_type == "If"}


def _is_mask(array: Array, is_near_a_fill: bool) -> bool:
    values = array.reshape(-1)[:: max(1, array.size // 4096)]
    if not array.any():
        return is_near_a_fill
    return bool(
        np.abs(values).max() > metrics.MASKED or (tensors.looks_exact(values) and values.any())
    )
