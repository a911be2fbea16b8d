"""The first lines of `optimize`'s summary: what changed, and where the result runs."""

import re
from collections import Counter
from collections.abc import Iterator

from normfold.records import Report, Verdict
from normfold.targets.reach import NARROWED

_VERBS = ("removed", "calibrated", "folded", "fused", "evaluated")
# The kinds of site that do not name a thing which takes a plain "s".
_NOUNS = {
    "Scale/shift": ("scale or shift", "scales and shifts"),
    "Branches": ("set of parallel branches", "sets of parallel branches"),
    "Activation": ("activation", "activations"),
    "Random mask": ("random mask", "random masks"),
    "Norm of a constant": ("norm of a constant", "norms of constants"),
}


def lines(report: Report) -> list[str]:
    """Nothing for other commands, for several models, or if the result must not be used."""
    result, is_one_result = report.candidate, report.command == "optimize" and not report.parts
    if result is None or not is_one_result or report.verdict is Verdict.DIFFER:
        return []
    rules = list(dict.fromkeys(item.rule for item in report.rewrites))
    deeds = "; ".join(_deeds(report)) or (
        f"applied only {_listed(rules)}" if rules else "changed no node"
    )
    oldest = result.oldest_onnxruntime
    needs = oldest if oldest.startswith("newer") else f"{oldest} or later"
    is_default = re.fullmatch(r"onnxruntime[:\d.]*", report.target or "onnxruntime")
    written = "" if is_default else f"is written for {report.target}, and "
    narrowed = next((note for note in report.notes if note.startswith(NARROWED)), "")
    return [
        f"{deeds[0].upper()}{deeds[1:]}.",
        f"The result {written}runs in onnxruntime {needs}. {narrowed}".strip(),
    ]


def _deeds(report: Report) -> Iterator[str]:
    for outcome in (*_VERBS, "respelled"):
        kinds = Counter(site.kind for site in report.sites if site.outcome == outcome)
        if branches := kinds.pop("Branches", 0):
            yield f"merged {_named('Branches', branches)}"
        if kinds:
            verb = outcome if outcome in _VERBS else "rewrote"
            yield f"{verb} {_listed([_named(*item) for item in kinds.items()])}"
    rules = {item.rule: item for item in report.rewrites}
    if (step := rules.get("simplify")) and (gone := len(step.removed) - len(step.added)) > 0:
        yield f"simplified {gone:,} node{'s' * (gone > 1)} away"
    if "rescale" in rules:
        yield "scaled what float16 cannot hold"
    if "convert" in rules:
        yield "converted to float16"
    if rules.keys() & {"lower", "biases", "layout"}:
        yield "wrote onnxruntime's own ops"
    if report.mode_changes:
        yield "switched to eval mode"


def _named(kind: str, count: int) -> str:
    return f"{count:,} {_NOUNS.get(kind, (kind, f'{kind}s'))[count > 1]}"


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))
