"""A report as one page that needs no script, font or network."""

import html
import math
from collections.abc import Callable, Iterable, Iterator

from normfold.records import Comparison, Generation, Loss, Report, Verdict
from normfold.report import content, headline, tables
from normfold.report.text import Table, printable

_STYLE = """
:root { color-scheme: light dark; --line: #8884; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.3rem; } h2 { font-size: 1.05rem; margin: 1.8rem 0 .4rem; }
h1, p, li, td { overflow-wrap: anywhere; }
table { border-collapse: collapse; }
th, td { padding: .2rem 1.2rem .2rem 0; text-align: left; border-bottom: 1px solid var(--line); }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
.agree { --tone: #1a8f4c; } .differ { --tone: #d92d2d; }
.inconclusive, .warning { --tone: #c98a00; } .unchecked { --tone: #888; }
.banner { border-left: 5px solid var(--tone); padding: .6rem 1rem; background: #8881; }
svg { width: 100%; font-size: 12px; } svg text { fill: currentColor; }
svg line { stroke: var(--line); } svg circle, svg rect { fill: var(--tone); }
svg path { stroke: currentColor; fill: none; stroke-dasharray: 4 3; }
svg polyline { stroke: currentColor; fill: none; opacity: .6; }
footer { margin-top: 2rem; font-size: .85rem; opacity: .7; overflow-wrap: anywhere; }
"""
_MOST_DB = 90  # Above this only float32 rounds.
_WIDTH, _HEIGHT, _LEFT, _MARGIN = 900, 300, 56, 16  # The plot, in SVG units.


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _table(table: Table) -> Iterator[str]:
    yield f"<h2>{table.title}</h2><table>"
    for tag, row in (("th", table.header), *(("td", row) for row in table.rows)):
        kinds = (' class="number"' if index in table.numeric else "" for index in range(len(row)))
        cells = (f"<{tag}{kind}>{_escaped(cell)}</{tag}>" for kind, cell in zip(kinds, row))
        yield f"<tr>{''.join(cells)}</tr>"
    yield "</table>"


def _log_axis(given: Iterable[float | None]) -> tuple[Callable[[float | None], float], list[str]]:
    """The height of a number, and the lines of the grid."""
    numbers = [n for n in given if n and math.isfinite(n)] or [1]
    low = max(math.floor(math.log10(min(numbers))) - 1, -18)
    high = max(min(math.ceil(math.log10(max(numbers))), 6), low + 1)

    def y(number: float | None) -> float:
        exponent = min(max(math.log10(number or 1e-300), low), high)
        return round(_MARGIN + (high - exponent) / (high - low) * (_HEIGHT - 2 * _MARGIN), 1)

    grid = []
    for exponent in range(high, low - 1, -1 - (high - low) // 14):
        level, label = y(10.0**exponent), f"{'≤ ' * (exponent == low)}1e{exponent}"
        grid.append(f'<line x1="{_LEFT}" x2="{_WIDTH}" y1="{level}" y2="{level}"/>')
        grid.append(f'<text x="{_LEFT - 6}" y="{level + 4}" text-anchor="end">{label}</text>')
    return y, grid


def _step_plot(generations: list[Generation]) -> Iterator[str]:
    series = [own.kl or own.errors for own in generations]
    y, grid = _log_axis(number for own in series for number in own)
    count, figure = max(map(len, series)), "KL divergence" if generations[0].kl else "Error"
    yield f"<h2>{figure} by step</h2>"
    yield f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{figure} by step">'
    yield from grid
    for own, numbers in zip(generations, series):
        places = [
            (_LEFT + (at + 0.5) * (_WIDTH - _LEFT) / count, y(n)) for at, n in enumerate(numbers)
        ]
        points = " ".join(f"{x:.1f},{level}" for x, level in places)
        yield f'<polyline points="{points}"><title>{_escaped(own.prompt)}</title></polyline>'
        for step, ((x, level), share) in enumerate(zip(places, own.top1), start=1):
            if share < 1:
                hint = f"<title>Step {step} of {_escaped(own.prompt or 'a start')}</title>"
                yield f'<circle class="differ" cx="{x:.1f}" cy="{level}" r="4">{hint}</circle>'
    dots = " At a dot, the two choose other tokens." if generations[0].kl else ""
    yield f"</svg><p>Each line runs from a start to step {count}.{dots}</p>"


def _plot(points: list[Comparison]) -> Iterator[str]:
    y, grid = _log_axis(number for point in points for number in (point.error, point.limit))
    step = (_WIDTH - _LEFT) / len(points)
    yield "<h2>Error against limit</h2>"
    yield f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Error by layer">'
    yield from grid
    steps = " ".join(f"V{y(point.limit)} h{step:.2f}" for point in points)
    yield f'<path d="M{_LEFT},{y(points[0].limit)} {steps}"/>'
    for index, point in enumerate(points):
        x, level = round(_LEFT + (index + 0.5) * step, 1), y(point.error)
        tag, place = "circle", f'cx="{x}" cy="{level}" r="4"'
        if point.is_of_an_output:
            tag, place = "rect", f'x="{x - 4:.1f}" y="{level - 4:.1f}" width="8" height="8"'
        hint = f"<title>{_escaped(point.describe())}</title>"
        yield f'<{tag} class="{point.verdict.value}" {place}>{hint}</{tag}>'
    yield (
        "</svg><p>Dots are layers run alone, in the order they were checked; squares are the "
        "model's outputs. The dashed line is the limit. Point at a mark for its name.</p>"
    )


def _plotted(losses: list[Loss]) -> list[Loss]:
    """Without the exact layers between the lossy ones."""
    return [item for item in losses if item.snr < _MOST_DB or item.verdict is not Verdict.AGREE]


def _loss_plot(losses: list[Loss]) -> Iterator[str]:
    high = 10 * math.ceil(
        min(max(max(item.snr, item.limit) for item in losses), _MOST_DB) / 10 + 0.1
    )
    high, step = max(high, 10), (_WIDTH - _LEFT) / len(losses)

    def y(decibels: float) -> float:
        return round(
            _MARGIN + (1 - min(max(decibels, 0), high) / high) * (_HEIGHT - 2 * _MARGIN), 1
        )

    yield "<h2>Signal-to-noise by layer</h2>"
    yield f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Loss by layer">'
    for level in range(0, high + 1, 10):
        yield f'<line x1="{_LEFT}" x2="{_WIDTH}" y1="{y(level)}" y2="{y(level)}"/>'
        yield f'<text x="{_LEFT - 6}" y="{y(level) + 4}" text-anchor="end">{level} dB</text>'
    limits = (
        f"M{_LEFT + i * step:.1f},{y(item.limit)} h{step:.2f}" for i, item in enumerate(losses)
    )
    yield f'<path d="{" ".join(limits)}"/>'
    for index, item in enumerate(losses):
        place = f'cx="{_LEFT + (index + 0.5) * step:.1f}" cy="{y(item.snr)}" r="4"'
        hint = _escaped(f"{item.layer}: {item.describe()} {item.cause}".strip())
        yield f'<circle class="{item.verdict.value}" {place}><title>{hint}</title></circle>'
    yield (
        "</svg><p>Each dot is a layer run alone on the reference's activations, in the model's "
        "order; lower is worse. The dashes are the limits. Point at a dot for its name.</p>"
    )


def render(report: Report) -> str:
    title = _escaped(content.title(report))
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>{title}</title><style>{_STYLE}</style></head><body><h1>{title}</h1>",
    ]
    banners = (report.verdict.value, report.explanation), ("warning", content.mode_warning(report))
    parts += [f'<p class="banner {tone}">{_escaped(text)}</p>' for tone, text in banners if text]
    parts += [f"<p>{_escaped(line)}</p>" for line in headline.lines(report)]
    remarks = [*content.parity_lines(report), *content.remarks(report)]
    parts += ["<ul>", *(f"<li>{_escaped(line)}</li>" for line in remarks), "</ul>"]
    parts += _step_plot(report.generations) if report.generations else ()
    parts += _loss_plot(losses) if (losses := _plotted(report.losses)) else ()
    if points := [item for item in report.comparisons if item.error is not None]:
        parts += _plot(points)
    for table in (*tables.of(report), tables.comparisons(report)):
        parts += _table(table) if table.rows else ()
    facts = [f"{name} {version}" for name, version in report.versions.items()]
    lines = [" · ".join([*facts, f"seed {report.seed}"])]
    for info in filter(None, (report.reference, report.candidate)):
        lines += [f"{name}: SHA-256 {digest}" for name, digest in info.sha256.items()]
    parts += ["<footer>", "<br>".join(map(_escaped, lines)), "</footer></body></html>", ""]
    return "\n".join(parts)
