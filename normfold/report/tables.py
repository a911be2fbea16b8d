"""The tables of a report, and which of them each command shows."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sized

from normfold.records import Fidelity, ModelInfo, Report, Timing, Verdict
from normfold.report import sites
from normfold.report.text import Table, counted

_SCOPES = {"shipped": "output, runtime's optimizer on", "steps": "output, over the steps"}
_LARGEST_HALF = 65504  # In float16.


def of(report: Report, most: int | None = None) -> list[Table]:
    """Of the rankings, at `most` so many rows."""
    if report.parts:
        return [parts(report)]
    chosen = {
        "optimize": [
            sites.counts(report),
            drift(report, most),
            float16(report),
            models(report),
            fidelity(report, most),
        ],
        "inspect": [sites.planned(report), float16(report), models(report)],
        "check": [
            models(report),
            losses(report, most),
            fidelity(report, most),
            continuations(report, most),
        ],
        "bench": [timings(report)],
    }.get(report.command, [models(report)])
    return [table for table in chosen if table.rows]


def _shown(some: Sized, whole: Sized) -> str:
    return "" if len(some) == len(whole) else f" ({len(some)} of {len(whole):,})"


def models(report: Report) -> Table:
    infos = [info for info in (report.reference, report.candidate) if info]
    names = ["reference", "candidate"] if report.command == "check" else ["before", "after"]
    facts: dict[str, Callable[[ModelInfo], str]] = {
        "nodes": lambda info: f"{info.nodes:,}",
        "size": lambda info: _size(info.size),
        "opset": lambda info: str(info.opset),
        "oldest onnxruntime": lambda info: info.oldest_onnxruntime,
    }
    if not report.reference.opset and report.command == "check":  # A folder of recorded outputs.
        infos, names = infos[1:], names[1:]
    rows = [[label, *map(fact, infos)] for label, fact in facts.items()]
    return Table("Model", ["", *names[: len(infos)]], rows, {1, 2})


def _size(size: int) -> str:
    unit, factor = next(
        (u, f) for u, f in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if size >= f or f == 1e3
    )
    return f"{size / factor:.1f} {unit}"


def drift(report: Report, most: int | None = None) -> Table:
    ranked = sorted(report.drift, key=lambda item: -(item.mean_shift or 0))[:most]
    rows = [
        [
            item.place,
            f"{item.values_per_channel:,}",
            "had none" if item.mean_shift is None else f"{item.mean_shift:.2f} σ",
            "" if item.variance_ratio is None else f"× {item.variance_ratio:.3g}",
        ]
        for item in ranked
    ]
    shown = _shown(rows, report.drift)
    header = [f"calibrated layer{shown}", "values per channel", "mean moved", "variance"]
    return Table("Calibration", header, rows, {1, 2, 3})


def _timed_on(item: Timing) -> str:
    step = {"first": ", first step", "further": ", each further step"}.get(item.step, "")
    return f"{item.provider}, {counted(item.threads, 'thread')}{step}"


def timings(report: Report) -> Table:
    rows = []
    for index, item in enumerate(report.timings):
        previous = report.timings[index - 1]
        is_first = not index or _timed_on(previous) != _timed_on(item)
        ratio = f"{item.speedup:.2f}× ({item.interval[0]:.2f}–{item.interval[1]:.2f})"
        rows.append(
            [
                item.model,
                _timed_on(item),
                f"{item.median_ms:.3g} ({item.quartiles_ms[0]:.3g}–{item.quartiles_ms[1]:.3g})",
                f"{item.load_ms:.0f}",
                "" if is_first else ratio + (", within noise" if item.within_noise else ""),
            ]
        )
    header = ["model", "on", "median ms (quartiles)", "load ms", "speed-up (95%)"]
    return Table("Latency", header, rows, {2, 3})


def comparisons(report: Report) -> Table:
    rows = [
        [
            _SCOPES.get(item.scope, item.scope),
            item.name,
            item.provider,
            *("" if number is None else f"{number:.2g}" for number in (item.error, item.limit)),
            item.verdict.value,
        ]
        for item in sorted(report.comparisons, key=lambda item: item.verdict is Verdict.AGREE)
    ]
    return Table(
        "Checks", ["scope", "tensor", "provider", "error", "limit", "verdict"], rows, {3, 4}
    )


def losses(report: Report, most: int | None = None) -> Table:
    """Failures first, and then by loss."""
    ranked = sorted(report.losses, key=lambda item: (item.verdict is Verdict.AGREE, item.snr))[
        :most
    ]
    rows = [
        [item.layer, item.provider, item.format, f"{item.snr:.1f}", f"{item.limit:.0f}", item.cause]
        for item in ranked
    ]
    shown = _shown(rows, report.losses)
    header = [f"layer, run alone{shown}", "on", "format", "dB", "limit", "what is wrong"]
    return Table("Loss by layer", header, rows, {3, 4})


def fidelity(report: Report, most: int | None = None) -> Table:
    def cells(item: Fidelity) -> list[str]:
        figures = zip((item.snr, item.cosine, item.top1, item.kl), (".1f", ".4f", ".1%", ".2g"))
        return ["" if number is None else format(number, form) for number, form in figures]

    ranked = sorted(report.fidelity, key=lambda item: (item.kl is None, item.snr or 0))[:most]
    shown = _shown(ranked, report.fidelity)
    header = [f"output{shown}", "on", "signal-to-noise, dB", "centred cosine", "top-1 agreement"]
    header += ["KL divergence"] if any(item.kl is not None for item in ranked) else []
    rows = [[item.output, item.provider, *cells(item)][: len(header)] for item in ranked]
    return Table("Outputs", header, rows, {2, 3, 4, 5})


def continuations(report: Report, most: int | None = None) -> Table:
    """Those that part the soonest come first."""
    texts = [own for own in report.generations if own.prompt]
    ranked = sorted(texts, key=lambda own: own.first_difference or math.inf)[:most]
    rows = [
        [own.prompt, own.reference, own.candidate, str(own.first_difference or "")]
        for own in ranked
    ]
    shown = _shown(rows, texts)
    header = [f"prompt{shown}", "reference", "candidate", "part at step"]
    return Table("Continuations", header, rows, {3})


def float16(report: Report) -> Table:
    """Repeats are grouped, under the one that is largest."""
    groups = defaultdict(list)
    for risk in report.float16:
        groups[risk.kind, re.sub(r"-?\d+$", "", risk.action)].append(risk)
    rows = []
    for group in groups.values():
        worst = max(group, key=lambda risk: risk.peak)
        excess = f"{worst.peak / _LARGEST_HALF:.2g}×" if worst.peak > _LARGEST_HALF else ""
        place = worst.tensor + (f" and {len(group) - 1} more" if group[1:] else "")
        rows.append([str(len(group)), worst.kind, f"{worst.peak:.3g}", excess, worst.action, place])
    verb = "under --precision" if report.command == "inspect" else "what was done"
    return Table("Float16", ["", "in float16", "peak", "too large", verb, "at"], rows, {0, 2, 3})


def parts(report: Report) -> Table:
    def cells(own: Report | None) -> list[str]:
        if own is None or own.candidate is None:
            return ["", "", ""]
        old, new = own.reference, own.candidate
        done = sum(site.outcome in ("folded", "fused", "evaluated") for site in own.sites)
        share = f"{done} of {len(own.sites)}" if own.sites else ""
        return [share, f"{old.nodes:,} → {new.nodes:,}", f"{_size(old.size)} → {_size(new.size)}"]

    rows = [
        [part.name, *cells(part.report), part.outcome + ", not written" * part.is_withheld]
        for part in report.parts
    ]
    table = Table(
        "Models", ["model", "folded or fused", "nodes", "size", "verdict"], rows, {1, 2, 3}
    )
    if report.command == "check":
        return Table("Models", ["model", "verdict"], [[row[0], row[-1]] for row in rows])
    return table
