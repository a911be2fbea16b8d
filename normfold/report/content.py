"""What every view of a report says, as plain sentences and tables."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from statistics import fmean

from normfold.records import Comparison, Fidelity, ModelInfo, Report, Site, Timing, Verdict
from normfold.remarks import Reason
from normfold.report import headline

_COLUMNS = {
    "folded": "folded",
    "fused": "fused",
    "evaluated": "evaluated",
    "removed": "removed",
    "respelled": "rewritten",
    "native": "already fused",
    "fastest": "already fastest",
    "left": "left",
}
_SCOPES = {"shipped": "output, runtime's optimizer on", "steps": "output, over the steps"}
_INPUTS_SHOWN = 5  # A decoder has two for each layer.
_LARGEST_HALF = 65504  # In float16.
_FUTURE = {
    "folded": "fold into",
    "fused": "fuse as",
    "evaluated": "evaluate",
    "removed": "remove",
    "respelled": "rewrite as",
    "converted": "switch to eval-mode",
    "native": "keep",
    "fastest": "keep",
    "left": "leave",
}


@dataclass
class Table:
    """Rows of text, which each view lays out in its own way."""

    title: str
    header: list[str]
    rows: list[list[str]]
    numeric: set[int] = field(default_factory=set)


def printable(text: str) -> str:
    """Control characters from a model's names, made visible so that no terminal obeys them."""
    return re.sub(r"[^ -~]", lambda m: m[0] if m[0].isprintable() else ascii(m[0]).strip("'"), text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def title(report: Report) -> str:
    infos = (report.reference, report.candidate if report.command != "inspect" else None)
    joint = " vs " if report.command == "check" else " → "
    return f"normfold {report.command}: " + joint.join(i.path for i in infos if i and i.path)


def mode_warning(report: Report) -> str | None:
    if not report.mode_changes:
        return None
    counts = ", ".join(f"{count} {kind}" for kind, count in report.mode_changes.items())
    lead = {
        "optimize": "Outputs change on purpose. Switched to eval mode: {}. Parity is judged "
        "against the original with only that switch made.",
        "inspect": "optimize would change the outputs on purpose, switching to eval mode: {}.",
    }.get(report.command, "Compared in eval mode, after switching: {}.")
    dropped = ", ".join(f"'{name}'" for name in report.dropped_outputs)
    return lead.format(counts) + (f" Outputs dropped with it: {dropped}." if dropped else "")


def parity_lines(report: Report) -> list[str]:
    lines = []
    # A witness may show a fault in a layer that had passed, so "all passed" would mislead.
    failing = {c.scope for c in report.comparisons if c.verdict is not Verdict.AGREE}
    failing &= {"layer", "loss"}
    for scope in ("rewrite", "layer"):
        found = [item for item in report.comparisons if item.scope == scope]
        if found and (scope == "rewrite" or scope in failing or not failing):
            passed = [item for item in found if item.verdict is Verdict.AGREE]
            line = f"{len(passed)} of {counted(len(found), f'{scope} check')} passed"
            if passed:
                closest = max(passed, key=Comparison.share)
                line += f" (closest: error {closest.error:.2g}, limit {closest.limit:.2g})"
            failed = scope == "rewrite" and len(passed) < len(found)
            lines.append(line + ("; the other rewrites were not applied." if failed else "."))
    passed_count = sum(item.verdict is Verdict.AGREE for item in report.losses)
    if passed_count < len(report.losses) or (report.losses and not failing):
        lines.append(f"{passed_count:,} of {counted(len(report.losses), 'lossy layer')} passed.")
    lines += _step_lines(report)
    is_written = report.command == "optimize" and report.candidate and report.candidate.path
    if is_written and not report.parts and report.verdict is Verdict.INCONCLUSIVE:
        lines.append("Every applied rewrite passed alone, but the whole model was not judged.")
    return lines


def _step_lines(report: Report) -> Iterator[str]:
    for provider in dict.fromkeys(own.provider for own in report.generations):
        runs = [own for own in report.generations if own.provider == provider]
        kl, top1 = [n for own in runs for n in own.kl], [n for own in runs for n in own.top1]
        lead = f"Over {counted(sum(len(own.errors) for own in runs), 'step')} on {provider}"
        if not kl:
            yield f"{lead}, the largest error is {max(max(own.errors) for own in runs):.2g}."
            continue
        first = min(filter(None, (own.first_difference for own in runs)), default=None)
        tokens = f"the first other token is at step {first}" if first else "all tokens are the same"
        yield (
            f"{lead}: KL divergence {fmean(kl):.2g} (worst step {max(kl):.2g}), "
            f"top-1 agreement {fmean(top1):.1%}; {tokens}."
        )


def continuations(report: Report, most: int | None = None) -> Table:
    """Those that part the soonest come first."""
    texts = [own for own in report.generations if own.prompt]
    ranked = sorted(texts, key=lambda own: own.first_difference or math.inf)[:most]
    rows = [
        [own.prompt, own.reference, own.candidate, str(own.first_difference or "")]
        for own in ranked
    ]
    shown = "" if len(rows) == len(texts) else f" ({len(rows)} of {len(texts)})"
    header = [f"prompt{shown}", "reference", "candidate", "part at step"]
    return Table("Continuations", header, rows, {3})


def _grouped(sites: Iterable[Site], key: Callable[[Site], Hashable]) -> list[list[Site]]:
    groups = defaultdict(list)
    for site in sites:
        groups[key(site)].append(site)
    return list(groups.values())


def _places(sites: list[Site]) -> str:
    first = sites[0]
    place = f"{first.place} (in {first.scope})" if first.scope else first.place
    return place + (f" and {len(sites) - 1} more" if sites[1:] else "")


def _why(site: Site) -> str:
    remedy = f"; {site.remedy}" if site.remedy else ""
    return f"{site.because} [{site.reason}]{remedy}" if site.reason else ""


def _gist(site: Site) -> str:
    """A reason without the names and numbers that differ from site to site."""
    return re.sub(r"'.*'|\d[\d.,e+-]*", "", _why(site))


def _outcome(site: Site) -> str:
    """A norm that no other form would beat is done, and not left."""
    is_fastest = site.outcome == "left" and site.reason == Reason.NO_FASTER_FORM
    return "fastest" if is_fastest else site.outcome


def reasons(report: Report) -> list[str]:
    remarked = (site for site in report.sites if site.reason)
    groups = _grouped(remarked, lambda site: (site.kind, _state(site), _gist(site)))
    return [f"{_remark(group[0], len(group))}. At {_places(group)}." for group in groups]


def _remark(site: Site, count: int) -> str:
    if _outcome(site) == "fastest":
        return f"{site.kind} is already in its fastest form: {_why(site)}"
    return f"{count} {site.kind} {_state(site)}: {_why(site)}"


def _state(site: Site) -> str:
    changed = site.outcome in ("respelled", "fused")
    return f"{_COLUMNS[site.outcome]} as {site.form}" if changed and site.form else "left"


def counts(report: Report) -> Table:
    tally = Counter(
        (s.kind, _outcome(s) if s.outcome in _COLUMNS else "left") for s in report.sites
    )
    shown = {"folded", "fused", "left", *(outcome for _, outcome in tally)}
    columns = [outcome for outcome in _COLUMNS if outcome in shown]
    rows = [
        [kind, str(total), *(str(tally[kind, outcome]) for outcome in columns)]
        for kind, total in Counter(site.kind for site in report.sites).items()
    ]
    header = ["", "found", *(_COLUMNS[outcome] for outcome in columns)]
    return Table("Sites", header, rows, set(range(1, len(header))))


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


def sites(report: Report) -> Table:
    def cells(site: Site) -> tuple[str, ...]:
        axes = "" if site.axes is None else ",".join(map(str, site.axes))
        return (
            site.kind,
            axes + (f" in {counted(site.groups, 'group')}" if site.groups else ""),
            "" if site.epsilon is None else f"{site.epsilon:.3g}",
            (site.dtype or "") + (" (may overflow)" if site.overflow_risk else ""),
            site.mode,
            f"{_FUTURE.get(_outcome(site), site.outcome)} {site.form}".strip().removesuffix(
                " into"
            ),
        )

    rows = [
        [str(len(group)), *cells(group[0]), _places(group)]
        for group in _grouped(report.sites, lambda site: (cells(site), _gist(site)))
    ]
    return Table(
        "Sites", ["", "kind", "axes", "ε", "type", "mode", "optimize would", "at"], rows, {0}
    )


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
    shown = "" if len(rows) == len(report.drift) else f" ({len(rows)} of {len(report.drift)})"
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
    shown = "" if len(rows) == len(report.losses) else f" ({len(rows)} of {len(report.losses):,})"
    header = [f"layer, run alone{shown}", "on", "format", "dB", "limit", "what is wrong"]
    return Table("Loss by layer", header, rows, {3, 4})


def fidelity(report: Report, most: int | None = None) -> Table:
    def cells(item: Fidelity) -> list[str]:
        figures = zip((item.snr, item.cosine, item.top1, item.kl), (".1f", ".4f", ".1%", ".2g"))
        return ["" if number is None else format(number, form) for number, form in figures]

    ranked = sorted(report.fidelity, key=lambda item: (item.kl is None, item.snr or 0))[:most]
    shown = (
        "" if len(ranked) == len(report.fidelity) else f" ({len(ranked)} of {len(report.fidelity)})"
    )
    header = [f"output{shown}", "on", "signal-to-noise, dB", "centred cosine", "top-1 agreement"]
    header += ["KL divergence"] if any(item.kl is not None for item in ranked) else []
    rows = [[item.output, item.provider, *cells(item)][: len(header)] for item in ranked]
    return Table("Outputs", header, rows, {2, 3, 4, 5})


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
        sites = f"{done} of {len(own.sites)}" if own.sites else ""
        return [sites, f"{old.nodes:,} → {new.nodes:,}", f"{_size(old.size)} → {_size(new.size)}"]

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


def part_lines(report: Report, *, only_problems: bool = False) -> list[str]:
    """What went wrong with each of several models, and their notes, each said once."""
    said = defaultdict(list)
    for part in report.parts:
        lines = [part.error]
        if (own := part.report) is not None:
            is_problem = own.verdict in (Verdict.DIFFER, Verdict.INCONCLUSIVE)
            lines += [own.explanation * is_problem, mode_warning(own) or ""]
            lines += () if only_problems else own.notes
        for line in dict.fromkeys(filter(None, lines)):
            said[line].append(part.name)
    return [f"{', '.join(names)}: {line}" for line, names in said.items()]


def tables(report: Report, most: int | None = None) -> list[Table]:
    """Of the rankings, at `most` so many rows."""
    if report.parts:
        return [parts(report)]
    chosen = {
        "optimize": [
            counts(report),
            drift(report, most),
            float16(report),
            models(report),
            fidelity(report, most),
        ],
        "inspect": [sites(report), float16(report), models(report)],
        "check": [
            models(report),
            losses(report, most),
            fidelity(report, most),
            continuations(report, most),
        ],
        "bench": [timings(report)],
    }.get(report.command, [models(report)])
    return [table for table in chosen if table.rows]


def remarks(report: Report) -> list[str]:
    if report.parts:
        return [*part_lines(report), *report.notes]
    lines = reasons(report)
    if report.command in ("optimize", "inspect") and report.candidate and not report.sites:
        lines.append("No norms were found.")
    risky = [site for site in report.sites if site.overflow_risk]
    if risky := risky if report.command == "inspect" else [s for s in risky if s.outcome == "left"]:
        lines.append(
            f"{counted(len(risky), 'norm')} square in float16, which overflows from 256 on; "
            "a fused op keeps its statistics in float32."
        )
    for timing in report.timings[:1]:
        shown = [f"{name} {shape}" for name, shape in timing.shapes.items()]
        shapes = ", ".join([*shown[:_INPUTS_SHOWN], "…"] if shown[_INPUTS_SHOWN:] else shown)
        lines.append(f"Inputs: {shapes}. {counted(timing.runs, 'run')} each, in turns.")
    led_with = "".join(headline.lines(report))
    return [*lines, *(note for note in dict.fromkeys(report.notes) if note not in led_with)]
