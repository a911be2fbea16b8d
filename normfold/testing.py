"""Parity as an assertion, for a project's own tests."""

from typing import Any, Unpack

from normfold.commands.check import CheckOptions, check
from normfold.io.load import ModelLike
from normfold.records import Report
from normfold.report import content
from normfold.report.text import printable


def assert_parity(
    reference: ModelLike | Any,
    candidate: ModelLike,
    **options: Unpack[CheckOptions],
) -> Report:
    """Raise AssertionError unless the two agree; "could not tell" fails too.

    The reference may be a `torch.nn.Module`, which is run in eval mode and left as it was.
    """
    __tracebackhide__ = True
    report = check(reference, candidate, **options)
    if not report:
        lines = [report.explanation, *content.parity_lines(report), *content.remarks(report)]
        raise AssertionError("\n".join(map(printable, lines)))
    return report
