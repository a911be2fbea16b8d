"""Say what a verdict rests on, and each thing once."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from normfold.records import Fidelity, Verdict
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


def blame_made_up_inputs(outcome: Outcome) -> None:
    """In the finding that the verdict will quote."""
    found = outcome.comparisons
    quoted = first(found, Verdict.DIFFER) or first(found, Verdict.INCONCLUSIVE)
    if quoted and quoted.scope in ("loss", "output", "shipped") and "--inputs" not in quoted.detail:
        cause = "the inputs were made up, which may be the cause, so try real --inputs"
        quoted.detail = metrics.joined(quoted.detail, cause)


def optimizer_costs(plain: dict[str, Fidelity], shipped: dict[str, Fidelity]) -> Iterator[str]:
    for name in shipped:
        before, after = plain[name].snr, shipped[name].snr
        if before is None or after is None or after > limits.FLOAT16_DB:
            continue
        if after < before - limits.RANGE_RELIEF_DB:
            level = "At onnxruntime's default optimization level"
            yield f"{level}, '{name}' has {after:.1f} dB instead of {before:.1f}."


def grouped(notes: Iterable[str]) -> list[str]:
    """The first of the notes that differ only in a name and in numbers stands for all of them."""
    groups: dict[str, dict[str, None]] = defaultdict(dict)
    for note in notes:
        unnamed = re.sub(r"(?<!\w)'.*?'(?!\w)", "", note, count=1)
        groups[re.sub(r"\d[\d.e+-]*", "", unnamed)][note] = None
    firsts = ((next(iter(group)), len(group) - 1) for group in groups.values())
    return [f"{note} Likewise for {more} more." if more else note for note, more in firsts]
