"""The summary that a person reads after a command."""

import sys

from rich import box
from rich.console import Console, JustifyMethod
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from normfold.records import Report, Verdict
from normfold.report import content, headline, tables
from normfold.report.text import Table as TextTable
from normfold.report.text import printable

_COLOURS = {Verdict.AGREE: "green", Verdict.DIFFER: "red", Verdict.INCONCLUSIVE: "yellow"}


def _text(words: str, style: str = "") -> Text:
    """Never markup, whatever a model calls its tensors."""
    return Text(printable(words), style, overflow="fold")


class _Console(Console):
    """Leaves a closed pipe to the caller."""

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which means that the models differ.


def _grid(table: TextTable, width: int) -> Table:
    header, rows = table.header, [list(map(_text, row)) for row in table.rows]
    needed = sum(max(map(len, column)) + 2 for column in zip(header, *table.rows))
    if needed > width and header[-1] == "at":  # Or every column would be cut mid-word.
        header = [*header[:-2], f"{header[-2]}, at"]
        rows = [[*row[:-2], Text.assemble(row[-2], ("\n" + row[-1].plain, "dim"))] for row in rows]
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, name in enumerate(header):
        justify: JustifyMethod = "right" if index in table.numeric else "left"
        grid.add_column(name, justify=justify, overflow="fold")
    for row in rows:
        grid.add_row(*row)
    return grid


def show(report: Report) -> None:
    console = _Console(width=None if sys.stdout.isatty() else 160)

    def say(line: str, style: str = "") -> None:
        console.print(_text(line, style), soft_wrap=not sys.stdout.isatty())

    say(content.title(report), "bold")
    if lead := headline.lines(report):
        console.print()
    for line in lead:
        say(line)
    if warning := content.mode_warning(report):
        console.print(Panel(_text(warning), title="Eval mode", border_style="yellow", expand=False))
    for table in tables.of(report, most=8):
        console.print()
        console.print(_grid(table, console.width))
    if remarks := content.remarks(report):
        console.print()
    for line in remarks:
        say(f"• {line}")
    if report.explanation:
        console.print()
        for line in content.parity_lines(report):
            say(line)
        say(report.explanation, f"bold {_COLOURS.get(report.verdict, '')}")
