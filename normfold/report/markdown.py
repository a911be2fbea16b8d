"""A report for a CI job's summary page."""

import re
from collections.abc import Iterator

from normfold.records import Report
from normfold.report import content, headline, tables
from normfold.report.text import Table, counted, printable

_MAX_CHECKS = 200  # GitHub cuts a job summary off at 1 MB.


def _escaped(text: str) -> str:
    """Entities stop markup and HTML. Inside a word, an underscore is no markup."""
    special = r"[\\`*\[\]<>&|~#!@$]|:(?=\S)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, lambda found: f"&#{ord(found[0])};", printable(text))


def _table(table: Table) -> Iterator[str]:
    rule = ["---:" if index in table.numeric else "---" for index in range(len(table.header))]
    for row in (table.header, rule, *table.rows):
        yield "| " + " | ".join(row if row is rule else map(_escaped, row)) + " |"
    yield ""


def render(report: Report) -> str:
    lines = [f"## {_escaped(content.title(report))}", ""]
    if report.explanation:
        lines += [f"**{_escaped(report.explanation)}**", ""]
    if lead := headline.lines(report):
        lines += [*(f"- {_escaped(line)}" for line in lead), ""]
    if warning := content.mode_warning(report):
        lines += ["> [!WARNING]", f"> {_escaped(warning)}", ""]
    for table in tables.of(report, _MAX_CHECKS):
        lines += _table(table)
    remarks = [*content.parity_lines(report), *content.remarks(report)]
    lines += [*(f"- {_escaped(line)}" for line in remarks), ""]
    if report.comparisons:
        checks = tables.comparisons(report)
        checks.rows = checks.rows[:_MAX_CHECKS]
        summary = f"{len(checks.rows)} of {counted(len(report.comparisons), 'check')}"
        lines += [f"<details><summary>{summary}</summary>", "", *_table(checks), "</details>", ""]
    return "\n".join(lines)
