"""Say what a verdict rests on, and each thing once."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from normfold.records import Comparison, Fidelity, Verdict
from normfold.verify import limits
from normfold.verify.measure import metrics, noise
from normfold.verify.measure.alone import Finding
from normfold.verify.outcome import Outcome, first

_KINDS_SHOWN = 4  # More would not fit a line.


def of_layers(found: list[Finding]) -> Outcome:
    """Each exact layer; of the lossy ones those that fail, or else the closest to its limit."""
    lossy = [(item, item.loss) for item in found if item.loss and item.loss.snr < noise.MOST_DB]
    shown = [item.comparison for item in found if not item.loss or not item.agrees]
    if all(item.agrees for item, _ in lossy):
        ranked = sorted(lossy, key=lambda pair: pair[1].snr - pair[1].limit)
        shown += [item.comparison for item, loss in ranked if not loss.cause][:1]
    kinds: dict[str, list[float]] = defaultdict(list)
    for item, loss in lossy:
        kinds[f"{item.kind} in {loss.format}"] += [] if loss.cause else [item.error**2]
    feeds = next((item.feeds for item in found if item.feeds), None)
    return Outcome(shown, feeds=feeds, losses=[loss for _, loss in lossy], spread=_spread(kinds))


def _spread(kinds: dict[str, list[float]]) -> str:
    totals = Counter({kind: sum(shares) for kind, shares in kinds.items() if shares})
    whole = sum(totals.values())
    parts = (
        f"{own / whole:.0%} in {len(kinds[kind])} × {kind}"
        for kind, own in totals.most_common(_KINDS_SHOWN)
    )
    return ", ".join(parts)


def add_causes(outcome: Outcome, *, is_made_up: bool) -> None:
    """To the finding that the verdict will quote."""
    found = outcome.comparisons
    if (quoted := first(found, Verdict.DIFFER) or first(found, Verdict.INCONCLUSIVE)) is None:
        return
    if (
        is_made_up
        and quoted.scope in ("loss", "output", "shipped")
        and "--inputs" not in quoted.detail
    ):
        cause = "the inputs were made up, which may be the cause, so try real --inputs"
        quoted.detail = metrics.joined(quoted.detail, cause)


def spread_out(outcome: Outcome, missed: Iterable[Comparison]) -> list[Comparison]:
    """Outputs that have lost too much, with why no layer is named for it."""
    missed = list(missed)
    if outcome.spread and outcome.agrees:
        cause = f"each layer passes, so the loss is spread out: their noise is {outcome.spread}"
        for item in missed:
            item.detail = metrics.joined(item.detail, cause * item.is_of_an_output)
    return missed


def optimizer_costs(plain: list[Fidelity], shipped: list[Fidelity]) -> Iterator[str]:
    for before, after in zip(plain, shipped):
        if before.snr is None or after.snr is None or after.snr > limits.FLOAT16_DB:
            continue
        if after.snr < before.snr - limits.RANGE_RELIEF_DB:
            yield (
                f"At onnxruntime's default optimization level, '{after.output}' has "
                f"{after.snr:.1f} dB instead of {before.snr:.1f}."
            )


def grouped(notes: Iterable[str]) -> list[str]:
    """The first of the notes that differ only in a name and in numbers stands for all of them."""
    groups: dict[str, dict[str, None]] = defaultdict(dict)
    for note in notes:
        unnamed = re.sub(r"(?<!\w)'.*?'(?!\w)", "", note, count=1)
        groups[re.sub(r"\d[\d.e+-]*", "", unnamed)][note] = None
    firsts = ((next(iter(group)), len(group) - 1) for group in groups.values())
    return [f"{note} Likewise for {more} more." if more else note for note, more in firsts]
