"""Run one segment alone, on the reference's activations and on probes."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from normfold.errors import RunError
from normfold.io import tensors
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.records import Comparison, Loss, Verdict
from normfold.runners import half
from normfold.verify import limits
from normfold.verify.inputs.layer_inputs import LayerInputs
from normfold.verify.inputs.thresholds import Threshold
from normfold.verify.measure import formats, metrics, noise, padding, pieces, tables
from normfold.verify.measure.losses import Layer, Losses
from normfold.verify.measure.noise import Noise
from normfold.verify.measure.pieces import Trial
from normfold.verify.pair.side import Segment, Stretch
from normfold.verify.pair.sides import Sides
from normfold.verify.pair.walk import Walk


@dataclass
class Finding:
    """About one segment. `layer` is what a lossy one loses, and `feeds` show a failure."""

    segment: Segment
    comparison: Comparison
    layer: Layer | None = None
    loss: Loss | None = None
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

    def __init__(self, sides: Sides, losses: Losses) -> None:
        self._sides, self._losses = sides, losses
        self._sound_epsilons: set[tuple[float, ...]] = set()
        # Many segments may read one table.
        self._changed_rows = cache(partial(tables.changed_rows, sides))

    def compare(
        self, segment: Segment, walk: Walk, *, within: Segment | None = None, probing: bool = True
    ) -> Finding:
        """`within` is a failing segment in this one, whose error no tolerance may then cover."""
        old, new, is_fixed = segment.old, segment.new, segment.has_fixed_range
        rows = self._of_tables(segment)
        if rows and rows.comparison.verdict is Verdict.DIFFER:
            return rows
        # Each reader of a scaled stream holds all of it, so one stands for all with the same ε.
        is_wide = len(new.starts) > limits.SMALL_COUNT
        inputs = LayerInputs(self._sides, segment, within or segment)
        if segment.is_lossy:
            layer = walk.loss(segment)
            is_known = is_wide and inputs.epsilons in self._sound_epsilons
            # A fixed range takes no other values.
            if layer.passes and probing and not is_fixed and not is_known:
                layer = self._on_aimed_probes(layer, inputs, only_epsilon=is_wide)
                if layer.passes and is_wide:
                    self._sound_epsilons.add(inputs.epsilons)
            found = of_layer(layer)
        else:
            found = self._exactly(segment, inputs, is_tolerant=not within, probing=probing)
        found.is_probed = inputs.has_signals
        is_aimed = not segment.is_lossy or not (is_fixed or is_wide)
        found.unprobed = list(inputs.unprobed(is_probed=is_aimed, is_fixed=is_fixed))
        if not segment.is_lossy or _working_ops(old) != _working_ops(new):
            found.read_inputs = old.side.inputs.intersection(old.starts)
        if not found.agrees and new.indices:
            ops = f"in the candidate: {_described(new)}"
            found.comparison.detail = metrics.joined(found.comparison.detail, ops)
        return rows if rows and found.agrees else found

    def _of_tables(self, segment: Segment) -> Finding | None:
        """If one differs in some rows, or cannot be compared in all."""
        lookups = [tables.lookups(own.side, own.indices) for own in (segment.old, segment.new)]
        try:
            changed = self._changed_rows(*lookups, segment.is_lossy) if all(lookups) else None
        except RunError as error:
            detail = f"its lookup table has changed, and cannot be read row by row: {error}"
            return Finding(segment, replace(_subject(segment), detail=detail))
        return changed and Finding(segment, metrics.judge(_subject(segment), *changed))

    def _exactly(
        self, segment: Segment, inputs: LayerInputs, *, is_tolerant: bool, probing: bool
    ) -> Finding:
        old, new = map(Stretch.alone, (segment.old, segment.new), inputs.of_each_side(inputs.real))
        limit = min(formats.limit(old.model), formats.limit(new.model))

        def excused(expected: Any, actual: Any) -> Any:
            ordered = self._sides.in_order(segment.new.end, expected, actual)
            return padding.blanked(expected, ordered, self._sides.padding.where(expected))

        def trial(samples: list[Feeds]) -> Trial:
            before, after = map(list, zip(*map(inputs.of_each_side, samples)))
            tolerance = self._sides.settings.tolerance if is_tolerant else None
            noise_at = 1 if inputs.has_signals else None
            return Trial(old, new, before, after, limit, noise_at, (), tolerance, excused)

        probed = [inputs.real, *(inputs.probes((old.model, new.model)) if probing else ())]
        choices = [probed + inputs.with_other_branches(probed), probed, probed[:1]]
        result, feeds = pieces.compare(map(trial, choices), _subject(segment))
        if result.verdict is Verdict.DIFFER:
            result.detail = metrics.joined(result.detail, inputs.described(feeds))
        return Finding(segment, result, feeds={} if result.verdict is Verdict.AGREE else feeds)

    def _on_aimed_probes(self, layer: Layer, inputs: LayerInputs, *, only_epsilon: bool) -> Layer:
        """In float32, as a format's rounding on inputs that were made up says nothing."""
        segment, aimed = layer.segment, inputs.at_other_constants(only_epsilon=only_epsilon)
        samples = zip(*(inputs.of_each_side(feeds) for _, _, feeds in aimed))
        with suppress(RunError):
            results = [
                pieces.outputs(own.alone(feeds[0]), list(feeds), half.in_float32)
                for own, feeds in zip((segment.old, segment.new), samples)
            ]
            for (cause, figures, _), (expected,), (actual,) in zip(aimed, *results):
                is_usable = tensors.is_float(expected) and not tensors.has_nan(expected)
                if is_usable and expected.shape == actual.shape:
                    found = self._losses.held(segment, Noise(expected, actual))
                    if not found.passes:
                        return replace(found, cause=cause, figures=figures)
        return layer


def of_layer(layer: Layer) -> Finding:
    verdict, side = Verdict.AGREE if layer.passes else Verdict.DIFFER, layer.segment.new.side
    facts = [] if layer.passes else [f"{layer.cause}: {layer.figures}"]
    if layer.cause == noise.CLIPPED and side.settings.inputs is None:
        verdict = Verdict.INCONCLUSIVE  # A calibrated range need not fit made-up inputs.
        facts.append("static ranges can be judged only on realistic --inputs")
    name, label = layer.segment.old.end, layer.segment.format.label
    loss = Loss(name, side.provider, label, layer.snr, layer.limit, verdict, layer.cause)
    detail = metrics.joined(loss.describe(), *facts)
    found = Comparison("loss", name, side.provider, verdict, detail=detail)
    return Finding(layer.segment, found, layer, loss)


def _subject(segment: Segment) -> Comparison:
    return Comparison("layer", segment.old.end, segment.new.side.provider, Verdict.INCONCLUSIVE)


def _working_ops(own: Stretch) -> Counter[str]:
    """Without those that only change a number format."""
    active = (node for node in own.nodes if not own.side.dynamic.isdisjoint(node.output))
    return Counter(n.op_type for n in active if Trait.CAST | Trait.QUANTIZED not in table.of(n))


def _described(own: Stretch) -> str:
    nodes = [node for node in own.nodes if own.side.varying.intersection(node.output)] or own.nodes
    nodes = [node for node in nodes if node.op_type != "Cast"] or nodes
    return ", ".join(f"{node.op_type} '{node.name or node.output[0]}'" for node in nodes[:4])
