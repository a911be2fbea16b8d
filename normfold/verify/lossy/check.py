"""The gate for a lossy candidate: its layers decide, and its outputs get figures."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

import numpy as np

from normfold.errors import RunError
from normfold.graph import ifs
from normfold.graph.dataflow import Dataflow
from normfold.inputs.generate import Sample
from normfold.inputs.samples import Samples
from normfold.inputs.sizes import Implied
from normfold.io import tensors
from normfold.options import Feeds
from normfold.records import Comparison, Fidelity, Loss, Verdict
from normfold.runners.model import ModelRunner
from normfold.runners.runner import Runner
from normfold.verify.inputs import extreme_sizes, thresholds, witnesses
from normfold.verify.lossy import tables
from normfold.verify.measure import figures, metrics, noise, overflow, ties
from normfold.verify.measure.excuses import Excuses
from normfold.verify.measure.losses import Layer
from normfold.verify.measure.outputs import failed_run, judge_placement
from normfold.verify.outcome import Outcome
from normfold.verify.pair import branches
from normfold.verify.pair.walk import Walk

_THRESHOLD_DIGITS = 2  # Half precision keeps about as many of a threshold.
_NOTHING_LEFT = 3  # dB, at which an output is half noise.
_OPTIMIZER_COSTS = 6  # dB that the runtime's optimizer may cost an output before a note says so.


@dataclass(frozen=True)
class Demands:
    """What the user asks of each output, beyond what its layers are held to."""

    snr: float | None = None
    cosine: float | None = None
    top1: float | None = None


class LossyCheck:
    """One comparison on some samples."""

    def __init__(self, reference: Runner, candidate: ModelRunner, samples: Samples) -> None:
        self._reference, self._candidate, self._samples = reference, candidate, samples
        self._provider, self._settings = candidate.provider, candidate.runtime.settings
        self._flow = Dataflow(candidate.model, samples.feeds[0])
        self._lists = ties.lists(self._flow)

    def run(self, demands: Demands, implied: Implied) -> Outcome:
        outcome = self.outputs(demands)
        if outcome.candidate_fails:
            return outcome
        if not isinstance(self._reference, ModelRunner):
            if demands == Demands() and self._settings.tolerance is None and outcome.agrees:
                detail = (
                    "this reference has no layers, and outputs alone do not tell a healthy "
                    "conversion from a broken one; give --min-snr, --min-cosine or --min-top1"
                )
                outcome.stop(self._provider, Verdict.INCONCLUSIVE, detail)
            return outcome
        outcome.put_first(self.layers(outcome.feeds or {}))
        if not outcome.has(Verdict.DIFFER):
            found = tables.failures(self._reference, self._candidate, self._samples.feeds[0])
            outcome.add(Outcome(list(found)))
        if not outcome.has(Verdict.DIFFER):
            outcome.add(self._at_extreme_sizes(self._reference))
        if not outcome.has(Verdict.DIFFER):
            outcome.add(self.witnesses(self._reference, implied))
        lost = (
            item for item in outcome.fidelity if item.snr is not None and item.snr < _NOTHING_LEFT
        )
        if outcome.agrees and (item := next((i for i in lost if self._is_plain(i.output)), None)):
            detail = f"each layer passes, and yet '{item.output}' has only {item.describe()}"
            outcome.stop(self._provider, Verdict.INCONCLUSIVE, detail)
        return outcome

    def _is_plain(self, output: str) -> bool:
        """Whether it holds measurements; classes and detections have no noise to speak of."""
        return output not in self._lists and tensors.is_float(
            self._samples.usual[0].outputs[output]
        )

    def outputs(self, demands: Demands) -> Outcome:
        """The figures with the optimizer off, and the input on which they are worst.

        The demands hold at the default optimization level too.
        """
        outcome, samples = Outcome(feeds=self._samples.feeds[0]), self._samples.usual
        excuses = [Excuses(self._reference, self._candidate, self._flow, s.feeds) for s in samples]
        for scope in ("output", "shipped")[: 1 + (self._provider != "openvino")]:
            try:
                with self._candidate.open(optimized=scope == "shipped") as running:
                    actual = [running.run(sample.feeds) for sample in samples]
                    if scope == "output":
                        outcome.placement = running.placement()
            except RunError as error:
                return failed_run(outcome, self._provider, error, is_shipped=scope == "shipped")
            runs = [
                (sample.outputs, own.in_order(sample.outputs, outputs), own.padding)
                for sample, outputs, own in zip(samples, actual, excuses)
            ]
            found = [figures.fidelity(name, self._provider, runs) for name in samples[0].outputs]
            outcome.comparisons += [self._judged(scope, item, runs, demands) for item in found]
            if scope == "output":
                outcome.fidelity, outcome.feeds = found, self._worst_input(runs)
                self._require_figures(outcome, demands)
            else:
                outcome.notes += _optimizer_notes(outcome.fidelity, found)
        judge_placement(outcome, self._provider)
        return outcome

    def _require_figures(self, outcome: Outcome, demands: Demands) -> None:
        """A demand that applies to no output has not been met."""
        for name, least in asdict(demands).items():
            if least is not None and all(getattr(item, name) is None for item in outcome.fidelity):
                detail = f"no output has the figure that --min-{name} is about; ask for another"
                outcome.stop(self._provider, Verdict.INCONCLUSIVE, detail)

    def _worst_input(self, runs: list[figures.Run]) -> Feeds:
        def least(run: figures.Run) -> float:
            found = (figures.fidelity(name, "", [run]).snr for name in run[0])
            return min((snr for snr in found if snr is not None), default=math.inf)

        ratios = [least(run) for run in runs]
        return self._samples.feeds[ratios.index(min(ratios))]

    def _judged(
        self, scope: str, found: Fidelity, runs: list[figures.Run], demands: Demands
    ) -> Comparison:
        name = found.output
        subject = Comparison(scope, name, self._provider, Verdict.AGREE, detail=found.describe())
        if any(tensors.has_nan(expected[name]) for expected, _, _ in runs):
            detail = "the reference gives NaN or infinity; try other --inputs"
            return replace(subject, verdict=Verdict.INCONCLUSIVE, detail=detail)
        for (expected, actual, _), feeds in zip(runs, self._samples.feeds):
            if problem := self._problem(name, expected, actual, feeds):
                return replace(subject, verdict=Verdict.DIFFER, detail=problem)
        for flag, least, figure in (
            ("--min-snr", demands.snr, found.snr),
            ("--min-cosine", demands.cosine, found.cosine),
            ("--min-top1", demands.top1, found.top1),
        ):
            if least is not None and figure is not None and not figure >= least:
                detail = f"{found.describe()}, which misses {flag} {least:g}"
                return replace(subject, verdict=Verdict.DIFFER, detail=detail)
        if (tolerance := self._settings.tolerance) is None:
            return subject
        blanked = ((a[name], p.blanked(a[name], b[name]) if p else b[name]) for a, b, p in runs)
        gap = metrics.widest(*(metrics.gap(a, b, tolerance) for a, b in blanked))
        return metrics.judge(replace(subject, detail="in units of atol + rtol·|reference|"), gap, 1)

    def _problem(self, name: str, expected: Feeds, actual: Feeds, feeds: Feeds) -> str:
        """What no number format excuses. The number of detections may change."""
        old, new = expected[name], actual[name]
        if name in self._lists and np.shape(old) != np.shape(new):
            return ""
        if tensors.is_float(old) and np.shape(old) == np.shape(new):
            new = np.where(noise.is_fill(old, new), old, new)
        if problem := metrics.gap(old, new).problem:
            cause = overflow.first(self._candidate, feeds)
            return f"the candidate {cause}; {problem}" if cause else problem
        return ""

    def layers(
        self,
        feeds: Feeds,
        *,
        tolerance: tuple[float, float] | None = None,
        every_node: bool = False,
    ) -> Outcome:
        """The failing layers, or else the one closest to its limit; and the losses of all."""
        assert isinstance(self._reference, ModelRunner)
        reference, doubts = self._reference, Outcome()

        def walk(choices: branches.Choices, feeds: Feeds) -> list[Layer]:
            padding = Excuses(reference, self._candidate, self._flow, feeds).padding
            sides = self._along(reference, choices)
            return Walk(
                sides, feeds=feeds, padding=padding, tolerance=tolerance, every_node=every_node
            ).run()

        try:
            choices = self._branches(reference, feeds)
            layers = walk(choices, feeds)
        except RunError as error:
            detail = f"the layers could not be run one by one: {error}"
            return Outcome().stop(self._provider, Verdict.INCONCLUSIVE, detail)
        for at, node in enumerate(branches.with_layers(reference.model)[: len(choices)]):
            others = (*choices[:at], not choices[at], *choices[at + 1 :])
            taking = (f for f in self._samples.feeds if self._branches(reference, f) == others)
            try:
                layers += walk(others, next(taking, feeds))
            except RunError:
                detail = f"no input takes the other branch of '{node.output[0]}'; try --inputs"
                if ifs.has_weights(node):  # Others mostly mend shapes that are not there.
                    doubts.stop(self._provider, Verdict.INCONCLUSIVE, detail)
        found = self._outcome(layers, feeds)
        found.add(doubts)
        return found

    def _outcome(self, layers: list[Layer], feeds: Feeds) -> Outcome:
        lossy = [layer for layer in layers if layer.snr < noise.MOST_DB]
        losses = [self._loss(layer) for layer in lossy]
        measured = (pair for pair in zip(lossy, losses) if not pair[0].cause)
        closest = sorted(measured, key=lambda pair: pair[0].snr - pair[0].limit)[:1]
        shown = [pair for pair in zip(lossy, losses) if not pair[0].passes] or closest
        return Outcome([self._comparison(*pair) for pair in shown], losses=losses, feeds=feeds)

    def _branches(self, reference: ModelRunner, feeds: Feeds) -> branches.Choices:
        """Those that the input takes; none unless both models take the same."""
        if not branches.with_layers(reference.model):
            return ()
        old, new = (branches.taken(runner, feeds) for runner in (reference, self._candidate))
        return old if old == new else ()

    def _along(
        self, reference: ModelRunner, choices: branches.Choices
    ) -> tuple[ModelRunner, ModelRunner]:
        old, new = (
            side.of(branches.inlined(side.model, choices)) for side in (reference, self._candidate)
        )
        return old, new

    def _loss(self, layer: Layer) -> Loss:
        verdict = Verdict.AGREE if layer.passes else Verdict.DIFFER
        if layer.cause == noise.CLIPPED and self._settings.inputs is None:
            verdict = Verdict.INCONCLUSIVE  # A calibrated range need not fit made-up inputs.
        figures = layer.format.label, layer.snr, layer.limit, verdict, layer.cause
        return Loss(layer.name, self._provider, *figures)

    def _comparison(self, layer: Layer, loss: Loss) -> Comparison:
        facts = [loss.describe()]
        if not layer.passes:
            facts += [f"{layer.cause}: {layer.figures}", f"in the candidate: {layer.ops}"]
        if loss.verdict is Verdict.INCONCLUSIVE:
            facts.append("static ranges can be judged only on realistic --inputs")
        return Comparison("loss", layer.name, self._provider, loss.verdict, detail="; ".join(facts))

    def _at_extreme_sizes(self, reference: ModelRunner) -> Outcome:
        found = map(self._breakage, extreme_sizes.accepted(reference, self._samples))
        return next((outcome for outcome in found if outcome.comparisons), Outcome())

    def _breakage(self, sample: Sample) -> Outcome:
        """Only a failed run or a broken output counts."""
        try:
            (actual,) = self._candidate.run([sample.feeds])
        except RunError as error:
            return failed_run(Outcome(feeds=sample.feeds), self._provider, error)
        for name in sample.outputs:
            if problem := self._problem(name, sample.outputs, actual, sample.feeds):
                found = Comparison("output", name, self._provider, Verdict.DIFFER, detail=problem)
                return Outcome([found], feeds=sample.feeds)
        return Outcome()

    def witnesses(self, reference: ModelRunner, implied: Implied) -> Outcome:
        def judge(sample: Sample) -> Outcome:
            broken = self._breakage(sample)
            return broken if broken.comparisons else self.layers(sample.feeds)

        old, new = Dataflow(reference.model, self._samples.feeds[0]), self._flow
        everything = range(len(old.nodes)), range(len(new.nodes))
        found = thresholds.differing(old, everything[0], new, everything[1], _THRESHOLD_DIGITS)
        # A quantizer drops the Clip that its range implies.
        found = [
            item
            for item in found
            if not (item.is_old and item.op_type == "Clip" and item.other is None)
        ]
        found = [item for item in found if item.op_type != "Cast"]  # The formats may cost that.
        has_new_attention = any("Attention" in node.op_type for node in new.nodes)
        search = witnesses.Search((reference, self._candidate), self._samples, implied, judge)
        return search.run(found, old.inputs if has_new_attention else set())


def _optimizer_notes(plain: list[Fidelity], shipped: list[Fidelity]) -> Iterator[str]:
    for before, after in zip(plain, shipped):
        if (
            before.snr is not None
            and after.snr is not None
            and after.snr < min(before.snr, 60) - _OPTIMIZER_COSTS
        ):
            yield (
                f"At onnxruntime's default optimization level, '{after.output}' has "
                f"{after.snr:.1f} dB instead of {before.snr:.1f}."
            )
