"""Compare two whole models, output by output, against the reference's own sensitivity."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from normfold.graph import tensors
from normfold.graph.snapshot import Snapshot
from normfold.options import Feeds
from normfold.records import Comparison, Verdict
from normfold.verify import compare, data, jitter, probes, relay, saturation
from normfold.verify.compare import Gap
from normfold.verify.float64 import in_float64
from normfold.verify.inputs import Generator, Sample
from normfold.verify.process import Crash, OutOfMemory, RunError
from normfold.verify.relay import Relay
from normfold.verify.runnable import is_random
from normfold.verify.runtime import Runtime, Session

JITTER_RUNS = 3
_SHIPPED_SAMPLES = 2
CHAOS = (
    0.05  # Jitter beyond which no difference would mean anything; in float32, also such a limit.
)
_BLUNT = 1e4  # A limit of this many rounding steps is worth a second look.


@dataclass
class Outcome:
    comparisons: list[Comparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    feeds: Feeds | None = None  # Inputs that the reference accepts; those that show a failure.
    candidate_fails: bool = False  # It does not run, although the reference does.


class WholeCheck:
    _SCOPES: tuple[str, ...] = ("output", "shipped")

    def __init__(
        self, runtime: Runtime, provider: str, reference: Snapshot, candidate: Snapshot
    ) -> None:
        self._runtime, self._provider, self._settings = runtime, provider, runtime.settings
        self._reference, self._candidate = reference, candidate
        self._rng = np.random.default_rng(self._settings.seed)
        self._samples: list[Sample] = []
        self._jitter: dict[str, float] = {}
        self._jitter_runs = 0
        self._precision = compare.precision(reference.proto)
        is_coarse = self._precision in tensors.HALF_TYPES or compare.quantizes(reference.proto)
        self._widest_limit = compare.JITTER_FACTOR * CHAOS if is_coarse else CHAOS
        self._outcome = Outcome()
        self._generator: Generator | None = None  # Unless the user gave the inputs.

    def run(self) -> Outcome:
        outcome = self._run_as_given()
        outcome = self._before_saturation(outcome) if self._is_blunt(outcome) else outcome
        is_open = any(c.verdict is Verdict.INCONCLUSIVE for c in outcome.comparisons[:1])
        return self._against_float64(outcome) if is_open and self._is_blunt(outcome) else outcome

    def _against_float64(self, outcome: Outcome) -> Outcome:
        """The reference's own rounding may be what is loud, as with E[x²] − E[x]²."""
        if type(self) is not WholeCheck or self._precision != ir.DataType.FLOAT:
            return outcome
        reference = in_float64(self._reference)
        sharper = WholeCheck(self._runtime, self._provider, reference, self._candidate)
        found = sharper._run_as_given()
        if any(item.verdict is not Verdict.AGREE for item in found.comparisons):
            return outcome
        found.notes.append("The reference is inaccurate in float32, so it was run in float64.")
        return found

    def _is_blunt(self, outcome: Outcome) -> bool:
        """Whether no fault was found, but none could have been either unless it were large."""
        if not self._samples or outcome.candidate_fails or self._settings.tolerance:
            return False
        sharp = _BLUNT * float(tensors.limits(self._precision).eps)
        verdicts = {item.verdict for item in outcome.comparisons}
        is_loose = any((item.limit or 0) > sharp for item in outcome.comparisons)
        return Verdict.DIFFER not in verdicts and (is_loose or Verdict.INCONCLUSIVE in verdicts)

    def _before_saturation(self, outcome: Outcome) -> Outcome:
        """A final Sigmoid or Softmax may flatten everything; then judge what goes into it."""
        reference, candidate, ops = saturation.removed(self._reference, self._candidate)
        if not ops or type(self) is not WholeCheck:
            return outcome
        sharper = WholeCheck(self._runtime, self._provider, reference, candidate)._run_as_given()
        if any(item.verdict is Verdict.INCONCLUSIVE for item in sharper.comparisons):
            return outcome
        for item in sharper.comparisons:
            if item.name in ops:
                item.detail = "; ".join(filter(None, (f"before its {ops[item.name]}", item.detail)))
        names = ", ".join(f"'{name}' before its {op}" for name, op in ops.items())
        sharper.notes.append(f"The outputs hardly vary on these inputs, so this judges {names}.")
        return sharper

    def _run_as_given(self) -> Outcome:
        outcome, stage = self._outcome, f"Comparing whole models on {self._provider}"
        self._settings.progress(stage, 0, 3)
        try:
            on_cpu = self._run_reference()
        except RunError as error:
            hint = (
                ""
                if isinstance(error, Crash | OutOfMemory)
                else "; try --inputs, --shape or --custom-ops"
            )
            return self._stop(Verdict.INCONCLUSIVE, f"the reference does not run: {error}{hint}")
        outcome.feeds = self._samples[0].feeds
        for step, scope in enumerate(self._SCOPES, start=1):
            self._settings.progress(stage, step, 3)
            try:
                with self._session(self._candidate, optimized=scope == "shipped") as session:
                    # Fusions go wrong by shape, not by value, so fewer inputs will do.
                    count = _SHIPPED_SAMPLES if scope == "shipped" else None
                    actual = [session.run(sample.feeds) for sample in self._samples[:count]]
            except RunError as error:
                return self._candidate_fails(scope, error)
            if scope == "output" and (moved := Counter(session.ops_on_cpu) - Counter(on_cpu)):
                listed = ", ".join(f"{count} {op}" for op, count in sorted(moved.items()))
                outcome.notes.append(f"These nodes moved from the GPU to the CPU: {listed}.")
            found = self._compare(scope, actual)
            outcome.comparisons += found
            if any(item.verdict is Verdict.DIFFER for item in found):
                return outcome
        if self._is_constant():
            return self._stop(
                Verdict.INCONCLUSIVE,
                "the reference's outputs are constant, so agreement proves nothing; try --inputs",
            )
        return outcome

    def _stop(self, verdict: Verdict, detail: str) -> Outcome:
        found = Comparison("model", "the whole model", self._provider, verdict, detail=detail)
        self._outcome.comparisons.append(found)
        return self._outcome

    def _run_reference(self) -> list[str]:
        given, proto = self._settings.inputs, self._reference.proto
        fed = None if given is None else list(data.batches(given, proto))
        opened: list[Session | Relay] = []

        @contextmanager
        def opener(budget: int) -> Iterator[Session | Relay]:
            with self._session(self._reference, budget=budget) as session:
                opened.append(session)
                yield session

        if fed is None:
            self._generator = Generator(self._reference, self._settings)
            self._samples = self._generator.samples(opener)
        else:
            with opener(0) as session:
                self._samples = [Sample(feeds, session.run(feeds)) for feeds in fed]
        if fed is None and is_random(proto):  # The attempts drew random numbers too.
            fed = [sample.feeds for sample in self._samples]
            self._samples = list(map(Sample, fed, self._run(self._reference, fed)))
        return opened[0].ops_on_cpu

    def _run(
        self, model: Snapshot, feeds: list[Feeds], optimized: bool = False, budget: int = 0
    ) -> list[Feeds]:
        with self._session(model, optimized, budget) as session:
            return [session.run(item) for item in feeds]

    def _session(
        self, model: Snapshot, optimized: bool = False, budget: int = 0
    ) -> AbstractContextManager[Session | Relay]:
        if optimized:
            return self._runtime.session(model, self._provider, optimized=True)
        return relay.session(self._runtime, model, self._provider, budget)

    def _reference_as_shipped(self) -> list[Feeds] | None:
        try:
            return self._run(self._reference, [s.feeds for s in self._samples], optimized=True)
        except RunError:
            return None

    def _candidate_fails(self, scope: str, error: RunError) -> Outcome:
        level = " at the default optimization level" if scope == "shipped" else ""
        if scope == "shipped" and self._reference_as_shipped() is None:
            return self._stop(Verdict.INCONCLUSIVE, f"neither model runs{level}: {error}")
        self._outcome.candidate_fails = True
        return self._stop(Verdict.INCONCLUSIVE, f"the candidate does not run{level}: {error}")

    def _gaps(self, name: str, actual: list[Feeds]) -> list[Gap]:
        tolerance = self._settings.tolerance
        pairs = zip(self._samples, actual)
        return [
            compare.gap(sample.outputs[name], outputs[name], tolerance) for sample, outputs in pairs
        ]

    def _compare(self, scope: str, actual: list[Feeds]) -> list[Comparison]:
        found: list[Comparison] = []
        own: list[Feeds] | None = None
        for name in self._samples[0].outputs:
            gaps = self._gaps(name, actual)
            gap = compare.widest(*gaps)
            subject = Comparison(scope, name, self._provider, Verdict.INCONCLUSIVE)
            result = self._judge(subject, gap)
            if result.verdict is Verdict.DIFFER and scope == "shipped":
                own = own or self._reference_as_shipped()
                result = self._excused(result, actual, own) if own else result
            if result.verdict is Verdict.DIFFER and all(
                r.verdict is not Verdict.DIFFER for r in found
            ):
                self._outcome.feeds = self._samples[gaps.index(gap)].feeds
                shown = f"with {data.described(self._outcome.feeds)}"
                result.detail = "; ".join(filter(None, (result.detail, shown)))
            found.append(result)
        return found

    def _judge(self, subject: Comparison, gap: Gap) -> Comparison:
        name = subject.name
        if any(compare.has_nan(sample.outputs[name]) for sample in self._samples):
            if gap.problem:
                return probes.judge(subject, gap, 0)
            return replace(
                subject, detail="the reference gives NaN or infinity; try other --inputs"
            )
        if self._settings.tolerance is not None:
            return probes.judge(
                replace(subject, detail="in units of atol + rtol·|reference|"), gap, 1
            )
        # Jitter only grows with more runs, so they can stop as soon as the error is explained.
        while not self._jitter_runs or (
            self._jitter_runs <= JITTER_RUNS and self._limit(name) < gap.error
        ):
            self._measure_jitter()
        is_nan = gap.problem and gap.worst is not None
        is_too_loose = self._widest_limit < self._limit(name) >= gap.error
        if (self._jitter[name] > CHAOS or is_too_loose) and not is_nan:
            detail = (
                f"the reference moves by {self._jitter[name]:.2g} when its numbers move by one "
                "rounding step, so its outputs tell nothing; try realistic --inputs"
            )
            return replace(subject, detail=detail)
        return probes.judge(subject, gap, min(self._limit(name), 1))

    def _limit(self, name: str) -> float:
        epsilon = float(tensors.limits(self._precision).eps)
        return compare.JITTER_FACTOR * max(self._jitter[name], epsilon)

    def _measure_jitter(self) -> None:
        self._jitter_runs += 1
        # One input is enough to show chaos, and mostly to explain the error as well.
        samples = self._samples[: 1 if self._jitter_runs == 1 else None]
        feeds = [jitter.nudged_feeds(sample.feeds, self._rng) for sample in samples]
        try:
            pairs = list(zip(*self._plain_and_nudged(feeds)))
        except RunError:
            pairs = []
        for name in self._samples[0].outputs:
            moved = compare.widest(*(compare.gap(a[name], b[name]) for a, b in pairs)).error
            self._jitter[name] = max(self._jitter.get(name, 0), moved)

    def _plain_and_nudged(self, feeds: list[Feeds]) -> tuple[list[Feeds], list[Feeds]]:
        nudged = jitter.with_nudged_vectors(self._reference, self._rng)
        summing = {3: in_float64, 4: jitter.with_shaken_sums}.get(self._jitter_runs)
        outputs = self._run(summing(nudged) if summing else nudged, feeds)
        return [sample.outputs for sample in self._samples], outputs

    def _excused(self, failed: Comparison, actual: list[Feeds], own: list[Feeds]) -> Comparison:
        """onnxruntime's optimizer may change the reference just as it changes the candidate."""
        name, limit = failed.name, failed.limit or 0
        drift = compare.widest(*self._gaps(name, own)).error
        pairs = zip(own, actual)
        gap = compare.widest(
            *(compare.gap(a[name], b[name], self._settings.tolerance) for a, b in pairs)
        )
        if drift <= limit:
            return failed
        if gap.error > limit and not self._settings.tolerance:
            moved = self._shipped_jitter(name, own)
            limit = min(max(limit, compare.JITTER_FACTOR * moved), CHAOS)
        changes = f"onnxruntime's own optimizer changes the reference's '{name}' by {drift:.2g}"
        if gap.error <= limit:
            self._outcome.notes.append(
                f"{changes}; the candidate is held to the reference as that optimizer leaves it."
            )
            return probes.judge(replace(failed, detail="", worst=None), gap, limit)
        if (failed.error or 0) <= 3 * drift:
            detail = f"{changes}, and the candidate's in another way"
            return replace(failed, verdict=Verdict.INCONCLUSIVE, detail=detail, worst=None)
        return failed

    def _shipped_jitter(self, name: str, own: list[Feeds]) -> float:
        """The optimizer's kernels may round more coarsely, as those for int8 do."""
        feeds = [jitter.nudged_feeds(sample.feeds, self._rng) for sample in self._samples]
        nudged = jitter.with_nudged_vectors(self._reference, self._rng)
        pairs = zip(own, self._run(nudged, feeds, optimized=True))
        return compare.widest(*(compare.gap(a[name], b[name]) for a, b in pairs)).error

    def _is_constant(self) -> bool:
        """Whether no output varies, from input to input or, failing that, within itself."""
        first, *others = self._samples
        inputs_vary = any(
            compare.gap([*first.feeds.values()], [*s.feeds.values()]).error for s in others
        )
        for name, value in first.outputs.items():
            arrays = [
                a for s in self._samples for a in compare.arrays_in(s.outputs[name]) if a.size
            ]
            is_flat = all((array == arrays[0].flat[0]).all() for array in arrays)
            if inputs_vary:
                if not is_flat and any(compare.gap(value, s.outputs[name]).error for s in others):
                    return False
            elif not is_flat or (arrays and arrays[0].size == 1):
                return False
        return True
