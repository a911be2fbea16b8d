"""Where a comparison of the outputs could not have shown a fault, try a sharper one."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from normfold.errors import RunError
from normfold.graph import saturation
from normfold.inputs.samples import Samples
from normfold.io import tensors
from normfold.io.tensors import MASKED
from normfold.options import Feeds
from normfold.providers import HOME
from normfold.records import Verdict
from normfold.runners import half
from normfold.runners.float64 import in_float64
from normfold.runners.model import ModelRunner
from normfold.verify import limits
from normfold.verify.measure import metrics, ties
from normfold.verify.measure.outputs import OutputCheck
from normfold.verify.outcome import Outcome
from normfold.verify.pair.side import Models


def sharpened(outcome: Outcome, models: Models, samples: Samples) -> Outcome:
    """The outcome as it is, unless it is blunt and another way of comparing gives a verdict."""

    def asked(opinion: Callable[[Models, Samples], Outcome | None]) -> Outcome:
        with suppress(RunError):  # The changed models do not run, so the first outcome stands.
            return opinion(models, samples) or outcome
        return outcome

    if outcome.candidate_fails:
        return outcome
    if not outcome.agrees:
        outcome = _minding_overflow(outcome, models, samples)
    if not outcome.agrees:
        outcome = asked(_with_the_same_decisions)
    if outcome.has(Verdict.DIFFER) or models.old.settings.tolerance:
        return outcome
    is_float32 = max(p.limit for p in models.old.precisions.values()) == limits.FLOAT32_ERROR
    blunt = limits.FAR_MORE * metrics.WHOLE_MODEL_ERROR
    is_loose = is_float32 and any((item.limit or 0) > blunt for item in outcome.comparisons)
    if is_loose or outcome.has(Verdict.INCONCLUSIVE):
        outcome = asked(_before_saturation)
    return asked(_against_float64) if is_float32 and outcome.has(Verdict.INCONCLUSIVE) else outcome


def _compared(models: Models, samples: Samples, note: str, *feeds: Feeds) -> Outcome:
    found = OutputCheck(models, samples.of(models.reference, [*feeds])).run()
    found.notes.append(note)
    return found


def _minding_overflow(outcome: Outcome, models: Models, samples: Samples) -> Outcome:
    """Name an overflow. If only the reference has it, hold the candidate to what was meant."""
    spoiled = (s.feeds for s in samples.usual if tensors.has_nan([*s.outputs.values()]))
    feeds = next(spoiled, outcome.feeds or samples.feeds[0])
    old, new = models.old.overflow(feeds), models.new.overflow(feeds)
    if old and not new:
        with suppress(RunError):
            meant = models.old.runner.of(half.in_float32(models.old.model))
            note = f"The reference {old}, so it was run in float32."
            return _compared(replace(models, reference=meant, is_exact=True), samples, note)
    causes = old and f"the reference {old}", new and f"the candidate {new}"
    for item in outcome.comparisons:
        if item.verdict is not Verdict.AGREE:
            item.detail = metrics.joined(*causes, item.detail)
    return outcome


def _with_the_same_decisions(models: Models, samples: Samples) -> Outcome | None:
    """They agree if each decision is the same op on inputs that agree, and so does the rest."""
    if (shared := ties.with_same_decisions(models, samples.feeds)) is None:
        return None
    note = (
        "Rounding tips a near tie inside the models, so they were compared up to each such "
        "decision, and from the reference's decisions on."
    )
    found = _compared(shared[0], samples, note, *shared[1])
    return replace(found, feeds=samples.feeds[0]) if found.agrees else None


def _before_saturation(models: Models, samples: Samples) -> Outcome | None:
    """A final Sigmoid or Softmax may flatten everything; then judge what goes into it."""
    old, new, ops = saturation.removed(models.old.model, models.new.model)
    if not ops:
        return None
    names = ", ".join(f"'{name}' before its {op}" for name, op in ops.items())
    note = f"The outputs hardly vary on these inputs, so this judges {names}."
    bare = replace(models, reference=models.old.runner.of(old), candidate=models.candidate.of(new))
    found = _compared(bare, samples, note)
    for item in found.comparisons:
        if item.worst and max(item.worst.reference, item.worst.candidate) < -MASKED:
            return None  # A mask's fill, whose size the Softmax did not see.
        if item.name in ops:
            item.detail = metrics.joined(f"before its {ops[item.name]}", item.detail)
    return None if found.has(Verdict.INCONCLUSIVE) else found


def _against_float64(models: Models, samples: Samples) -> Outcome | None:
    """The reference's own rounding may be what is loud, as with E[x²] − E[x]²."""
    exact = ModelRunner(models.candidate.runtime, HOME, in_float64(models.old.model))
    old, new = ([*r.run(samples.feeds[:1])[0].values()] for r in (exact, models.candidate))
    if metrics.gap(old, new).error > limits.CHAOS:  # One input shows that this is no help.
        return None
    note = "The reference is inaccurate in float32, so it was run in float64."
    found = _compared(replace(models, reference=exact), samples, note)
    return found if found.agrees else None
