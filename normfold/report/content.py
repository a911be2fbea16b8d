"""What every view of a report says in sentences."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from normfold.records import Comparison, Report, Verdict
from normfold.report import headline, sites
from normfold.report.text import counted

_INPUTS_SHOWN = 5  # A decoder has two for each layer.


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


def remarks(report: Report) -> list[str]:
    if report.parts:
        return [*part_lines(report), *report.notes]
    lines = sites.reasons(report)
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
