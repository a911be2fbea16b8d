"""Run one segment alone, on the reference's activations and on probes."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from normfold.errors import RunError
from normfold.io import tensors
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.providers import HOME
from normfold.records import Comparison, Loss, Verdict
from normfold.runners import half
from normfold.verify import limits
from normfold.verify.inputs import thresholds
from normfold.verify.inputs.layer_inputs import LayerInputs
from normfold.verify.inputs.thresholds import Threshold
from normfold.verify.measure import metrics, noise, padding, tables, ties
from normfold.verify.measure.formats import Format
from normfold.verify.measure.losses import Layer, Losses
from normfold.verify.measure.metrics import Gap
from normfold.verify.measure.noise import Noise
from normfold.verify.measure.padding import Padding
from normfold.verify.measure.pieces import ReferenceFails, compare_pieces
from normfold.verify.pair.sides import Segment, Sides
from normfold.verify.pair.walk import Walk


@dataclass
class Finding:
    """About one segment. `layer` is what a lossy one loses, and `feeds` show a failure."""

    comparison: Comparison
    layer: Layer | None = None
    loss: Loss | None = None
    kind: str = ""  # Its main op.
    feeds: Feeds = field(default_factory=dict)
    is_probed: bool = False
    # What a search for witnesses has to go on.
    unprobed: list[Threshold] = field(default_factory=list)
    read_inputs: set[str] = field(default_factory=set)

    @property
    def agrees(self) -> bool:
        return self.comparison.verdict is Verdict.AGREE

    @property
    def error(self) -> float:
        return 10 ** (-self.layer.snr / 20) if self.layer else self.comparison.error or 0

    @property
    def cause(self) -> str:
        return self.layer.cause if self.layer else ""


class Alone:
    """A layer gets the limit of its own number formats, whatever those of the others are."""

    def __init__(self, sides: Sides, losses: Losses, hidden: Padding) -> None:
        self._sides, self._losses, self._padding = sides, losses, hidden
        self._provider = sides.candidate.provider
        self._changed_rows = cache(self._compared_rows)  # Many segments may read one table.

    def compare(
        self, segment: Segment, walk: Walk, *, within: Segment | None = None, probing: bool = True
    ) -> Finding:
        """`within` is a failing segment in this one, whose error no tolerance may then cover."""
        used = self._losses.format(segment)
        # A fixed range takes no other values, and each reader of a scaled stream holds all of it.
        is_fixed = self._losses.has_fixed_range(segment)
        takes_probes = used is Format.FLOAT32 or not (
            is_fixed or segment.starts[limits.SMALL_COUNT :]
        )
        inputs = LayerInputs(self._sides, segment, used, within or segment)
        if (changed := self._changed_table(segment, used)) is not None:
            return Finding(changed)
        if used is Format.FLOAT32:
            found = self._exactly(segment, inputs, is_tolerant=not within, probing=probing)
        else:
            layer = walk.measured(segment)
            if layer is None or not layer.passes:
                layer = self._losses.layer(segment, {n: walk.value(n) for n, _ in segment.starts})
            if layer.passes and probing and takes_probes:
                layer = self._on_aimed_probes(layer, inputs)
            found = self.of_layer(layer)
        found.is_probed = inputs.has_signals
        found.unprobed = list(inputs.unprobed(is_probed=takes_probes, is_fixed=is_fixed))
        if used is Format.FLOAT32 or self._is_rebuilt(segment):
            found.read_inputs = self._sides.old.inputs.intersection(segment.old_starts)
        if not found.agrees and (ops := self._sides.ops(segment)):
            found.comparison.detail = metrics.joined(
                found.comparison.detail, f"in the candidate: {ops}"
            )
        return found

    def is_aimed(self, segment: Segment) -> bool:
        """Whether a witness may have something new to say about it."""
        old, new = self._sides.old, self._sides.new
        differing = thresholds.differing(old, segment.old_nodes, new, segment.nodes)
        return bool(differing) or not old.inputs.isdisjoint(segment.old_starts)

    def of_layer(self, layer: Layer) -> Finding:
        verdict = Verdict.AGREE if layer.passes else Verdict.DIFFER
        if layer.cause == noise.CLIPPED and self._sides.settings.inputs is None:
            verdict = Verdict.INCONCLUSIVE  # A calibrated range need not fit made-up inputs.
        name, figures = layer.segment.old_end, (layer.snr, layer.limit, verdict, layer.cause)
        loss = Loss(name, self._provider, layer.format.label, *figures)
        facts = [loss.describe(), f"{layer.cause}: {layer.figures}" * (not layer.passes)]
        if verdict is Verdict.INCONCLUSIVE:
            facts.append("static ranges can be judged only on realistic --inputs")
        found = Comparison("loss", name, self._provider, verdict, detail=metrics.joined(*facts))
        ops = [self._sides.old.nodes[index] for index in layer.segment.old_nodes]
        heavy = [op for op in ops if Trait.LINEAR | Trait.NORM | Trait.ATTENTION in table.of(op)]
        return Finding(found, layer, loss, (heavy or ops)[-1].op_type if ops else "rounding")

    def _subject(self, segment: Segment) -> Comparison:
        return Comparison("layer", segment.old_end, self._provider, Verdict.INCONCLUSIVE)

    def _changed_table(self, segment: Segment, used: Format) -> Comparison | None:
        old, new = self._sides.old, self._sides.new
        lookups = tables.lookups(old, segment.old_nodes), tables.lookups(new, segment.nodes)
        found = self._changed_rows(*lookups, used is not Format.FLOAT32) if all(lookups) else None
        return found and metrics.judge(self._subject(segment), *found)

    def _compared_rows(
        self, old: tuple[int, ...], new: tuple[int, ...], is_lossy: bool
    ) -> tuple[Gap, float] | None:
        before = tables.read_by(self._sides.reference, self._sides.old, old)
        after = tables.read_by(self._sides.candidate, self._sides.new, new)
        return tables.changed_rows(before, after, is_lossy=is_lossy)

    def _is_rebuilt(self, segment: Segment) -> bool:
        """Whether it has other ops, beyond those that change a number format."""
        old, new = (
            Counter(
                node.op_type
                for node in map(flow.nodes.__getitem__, indices)
                if Trait.CAST | Trait.QUANTIZED not in table.of(node)
                and not flow.dynamic.isdisjoint(node.output)
            )
            for flow, indices in (
                (self._sides.old, segment.old_nodes),
                (self._sides.new, segment.nodes),
            )
        )
        return old != new

    def _exactly(
        self, segment: Segment, inputs: LayerInputs, *, is_tolerant: bool, probing: bool
    ) -> Finding:
        real, subject = inputs.real, self._subject(segment)
        like = inputs.of_each_side(real)
        pieces = self._sides.old_piece(segment, like[0]), self._sides.new_piece(segment, like[1])

        def blanked(expected: Any, actual: Any) -> Any:
            if segment.end in self._losses.lists:
                return ties.in_order(expected, actual)
            return padding.blanked(expected, actual, self._padding.where(expected))

        probed = [real, *(inputs.probes((pieces[0].model, pieces[1].model)) if probing else ())]
        flipped = inputs.with_other_branches(probed)
        failure = None
        for samples in [[*probed, *flipped]] * bool(flipped) + [probed, [real]]:
            old, new = zip(*map(inputs.of_each_side, samples))
            try:
                result, feeds = compare_pieces(
                    pieces,
                    ([*old], [*new]),
                    subject,
                    1 if inputs.has_signals else None,
                    tolerance=self._sides.settings.tolerance if is_tolerant else None,
                    blanked=blanked,
                )
            except ReferenceFails as error:  # Perhaps it refuses only what was made up.
                failure = error
                continue
            if result.verdict is Verdict.AGREE:
                return Finding(result)
            if result.verdict is Verdict.DIFFER:
                result.detail = metrics.joined(result.detail, inputs.described(feeds))
            return Finding(result, feeds=feeds)
        return Finding(replace(subject, detail=str(failure)), feeds=like[0])

    def _on_aimed_probes(self, layer: Layer, inputs: LayerInputs) -> Layer:
        """In float32, as a format's rounding on inputs that were made up says nothing."""
        segment = layer.segment
        if not (aimed := inputs.at_other_constants()):
            return layer
        old, new = zip(*(inputs.of_each_side(feeds) for _, _, feeds in aimed))
        pieces = self._sides.old_piece(segment, old[0]), self._sides.new_piece(segment, new[0])
        with suppress(RunError):
            before, after = (
                piece.runtime.run(half.in_float32(piece.model), HOME, samples)
                for piece, samples in zip(pieces, (old, new))
            )
            for (cause, figures, _), a, b in zip(aimed, before, after):
                expected, actual = a[segment.old_end], b[segment.end]
                is_usable = tensors.is_float(expected) and not tensors.has_nan(expected)
                if is_usable and expected.shape == actual.shape:
                    found = self._losses.held(segment, Noise(expected, actual))
                    if not found.passes:
                        return replace(found, cause=cause, figures=figures)
        return layer
