"""What a report says of its sites: how many there are, what became of each, and why."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable

from normfold.records import Report, Site
from normfold.remarks import Reason
from normfold.report.text import Table, counted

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


def reasons(report: Report) -> list[str]:
    remarked = (site for site in report.sites if site.reason)
    groups = _grouped(remarked, lambda site: (site.kind, _state(site), _gist(site)))
    return [f"{_remark(group[0], len(group))}. At {_places(group)}." for group in groups]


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


def planned(report: Report) -> Table:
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


def _remark(site: Site, count: int) -> str:
    if _outcome(site) == "fastest":
        return f"{site.kind} is already in its fastest form: {_why(site)}"
    return f"{count} {site.kind} {_state(site)}: {_why(site)}"


def _state(site: Site) -> str:
    changed = site.outcome in ("respelled", "fused")
    return f"{_COLUMNS[site.outcome]} as {site.form}" if changed and site.form else "left"
