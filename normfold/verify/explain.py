"""Say what a verdict rests on, and each thing once."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from normfold.ops.record import Trait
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
    plain = [(item, loss) for item, loss in lossy if not loss.cause]
    if plain and all(item.agrees for item, _ in lossy):
        shown.append(min(plain, key=lambda pair: pair[1].snr - pair[1].limit)[0].comparison)
    feeds = next((item.feeds for item in found if item.feeds), None)
    spread = _spread(item for item, _ in plain)
    return Outcome(shown, feeds=feeds, losses=[loss for _, loss in lossy], spread=spread)


def _spread(found: Iterable[Finding]) -> str:
    """The share of the noise that each kind of layer has, by its main op and its format."""
    kinds: dict[str, list[float]] = defaultdict(list)
    for item in found:
        old = item.segment.old
        main = old.having(Trait.LINEAR | Trait.NORM | Trait.ATTENTION) or old.nodes
        op_type = main[-1].op_type if main else "rounding"
        kinds[f"{op_type} in {item.segment.format.label}"].append(item.error**2)
    whole = sum(map(sum, kinds.values()))
    largest = sorted(kinds.items(), key=lambda kind: -sum(kind[1]))[:_KINDS_SHOWN]
    return ", ".join(f"{sum(own) / whole:.0%} in {len(own)} × {kind}" for kind, own in largest)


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
