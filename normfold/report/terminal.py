"""The summary that a person reads after a command."""

import sys

from rich import box
from rich.console import Console
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from normfold.records import Report, Verdict
from normfold.report import content

_COLOURS = {Verdict.AGREE: "green", Verdict.DIFFER: "red", Verdict.INCONCLUSIVE: "yellow"}


def _text(words: str, style: str = "") -> Text:
    """Never markup, whatever a model calls its tensors."""
    return Text(content.printable(words), style, overflow="fold")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which means that the models differ.


def show(report: Report) -> None:
    console = _Console(width=None if sys.stdout.isatty() else 160)
    console.print(_text(content.title(report), "bold"), soft_wrap=True)
    if warning := content.mode_warning(report):
        console.print(Panel(_text(warning), title="Eval mode", border_style="yellow", expand=False))
    for table in content.tables(report, most_drift=8):
        grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for index, name in enumerate(table.header):
            grid.add_column(
                name, justify="right" if index in table.numeric else "left", overflow="fold"
            )
        for row in table.rows:
            grid.add_row(*map(_text, row))
        console.print()
        console.print(grid)
    if remarks := content.remarks(report):
        console.print()
    for line in remarks:
        console.print(_text(f"• {line}"), soft_wrap=True)
    if report.explanation:
        console.print()
        for line in content.parity_lines(report):
            console.print(_text(line), soft_wrap=True)
        style = f"bold {_COLOURS.get(report.verdict, '')}"
        console.print(_text(report.explanation, style), soft_wrap=True)
