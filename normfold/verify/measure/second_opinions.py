"""Where a comparison of the outputs could not have shown a fault, try a sharper one."""

from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from normfold.errors import RunError
from normfold.inputs.generate import Sample
from normfold.inputs.samples import Samples
from normfold.io import tensors
from normfold.io.tensors import MASKED
from normfold.providers import HOME
from normfold.records import Verdict
from normfold.runners import half
from normfold.runners.float64 import in_float64
from normfold.runners.model import ModelRunner
from normfold.verify.measure import decisions, metrics, overflow, precision, saturation
from normfold.verify.measure.outputs import CHAOS, OutputCheck
from normfold.verify.outcome import Outcome

_BLUNT_LIMIT = 0.01  # In float32, a sound model's limit is a hundred times less.


def sharpened(
    reference: ModelRunner, candidate: ModelRunner, samples: Samples, outcome: Outcome
) -> Outcome:
    """The outcome as it is, unless it is blunt and another way of comparing gives a verdict."""
    outcome = _minding_overflow(reference, candidate, samples, outcome)
    if not outcome.candidate_fails and not outcome.agrees:
        with suppress(RunError):
            outcome = _with_the_same_decisions(reference, candidate, samples) or outcome
    is_float32 = precision.of(reference.model) == ir.DataType.FLOAT
    is_loose = is_float32 and any((item.limit or 0) > _BLUNT_LIMIT for item in outcome.comparisons)
    is_settled = outcome.has(Verdict.DIFFER) or outcome.candidate_fails
    if is_settled or reference.runtime.settings.tolerance:
        return outcome
    with suppress(RunError):  # The changed models do not run, so the first outcome stands.
        if is_loose or outcome.has(Verdict.INCONCLUSIVE):
            outcome = _before_saturation(reference, candidate, samples) or outcome
        if is_float32 and outcome.has(Verdict.INCONCLUSIVE):
            outcome = _against_float64(reference, candidate, samples) or outcome
    return outcome


def _minding_overflow(
    reference: ModelRunner, candidate: ModelRunner, samples: Samples, outcome: Outcome
) -> Outcome:
    """Name an overflow. If it is the reference's alone, hold the candidate to what was meant."""
    failed = [item for item in outcome.comparisons if item.verdict is not Verdict.AGREE]
    if not failed or outcome.candidate_fails or outcome.feeds is None:
        return outcome
    spoiled = (item.feeds for item in samples.usual if tensors.has_nan([*item.outputs.values()]))
    feeds = next(spoiled, outcome.feeds)
    old, new = (overflow.first(runner, feeds) for runner in (reference, candidate))
    if old and not new:
        with suppress(RunError):
            exact = reference.of(half.in_float32(reference.model))
            meant = _compare(exact, candidate, samples, is_exact=True)
            meant.notes.append(f"The reference {old}, so it was run in float32.")
            return meant
    causes = [f"the {who} {how}" for who, how in (("reference", old), ("candidate", new)) if how]
    for item in failed:
        item.detail = metrics.joined(*causes, item.detail)
    return outcome


def _with_the_same_decisions(
    reference: ModelRunner, candidate: ModelRunner, samples: Samples
) -> Outcome | None:
    if (shared := decisions.shared(reference, candidate, samples.feeds)) is None:
        return None
    fed = replace(samples, usual=[Sample(feeds, {}) for feeds in shared.feeds])
    found = _compare(reference.of(shared.reference), candidate.of(shared.candidate), fed)
    found.feeds = samples.feeds[0]
    found.notes.append(
        "Rounding tips a near tie inside the models, so they were compared up to each such "
        "decision, and from the reference's decisions on."
    )
    return found if found.agrees else None


def _before_saturation(
    reference: ModelRunner, candidate: ModelRunner, samples: Samples
) -> Outcome | None:
    """A final Sigmoid or Softmax may flatten everything; then judge what goes into it."""
    old, new, ops = saturation.removed(reference.model, candidate.model)
    found = _compare(reference.of(old), candidate.of(new), samples) if ops else None
    if found is None or found.has(Verdict.INCONCLUSIVE):
        return None
    worst = (item.worst for item in found.comparisons if item.worst)
    if any(max(item.reference, item.candidate) < -MASKED for item in worst):
        return None  # A mask's fill, whose size the Softmax did not see.
    for item in found.comparisons:
        if item.name in ops:
            item.detail = metrics.joined(f"before its {ops[item.name]}", item.detail)
    names = ", ".join(f"'{name}' before its {op}" for name, op in ops.items())
    found.notes.append(f"The outputs hardly vary on these inputs, so this judges {names}.")
    return found


def _against_float64(
    reference: ModelRunner, candidate: ModelRunner, samples: Samples
) -> Outcome | None:
    """The reference's own rounding may be what is loud, as with E[x²] − E[x]²."""
    exact = ModelRunner(reference.runtime, HOME, in_float64(reference.model))
    first = (list(runner.run(samples.feeds[:1])[0].values()) for runner in (exact, candidate))
    if (
        metrics.gap(next(first), next(first)).error > CHAOS
    ):  # One input is enough to see that this is no help.
        return None
    found = _compare(exact, candidate, samples)
    if found.has(Verdict.DIFFER) or found.has(Verdict.INCONCLUSIVE):
        return None
    found.notes.append("The reference is inaccurate in float32, so it was run in float64.")
    return found


def _compare(
    reference: ModelRunner, candidate: ModelRunner, samples: Samples, *, is_exact: bool = False
) -> Outcome:
    usual = list(map(Sample, samples.feeds, reference.run(samples.feeds)))
    return OutputCheck(reference, candidate, replace(samples, usual=usual), is_exact=is_exact).run()
