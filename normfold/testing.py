"""Parity as an assertion, for a project's own tests."""

from typing import Any, Unpack

from normfold.commands.check import check, check_module
from normfold.io.load import ModelLike
from normfold.options import RunOptions, listed
from normfold.records import Report
from normfold.report import content, stale


def assert_parity(
    reference: ModelLike | Any,
    candidate: ModelLike,
    *,
    eval: bool = False,
    **options: Unpack[RunOptions],
) -> Report:
    """Raise AssertionError unless the two agree; "could not tell" fails too.

    The reference may be a `torch.nn.Module`, which is run in eval mode and left as it was.
    """
    __tracebackhide__ = True
    if hasattr(reference, "named_modules"):
        with stale.removed(listed(options.get("report")), candidate):
            report = check_module(reference, candidate, options)
    else:
        report = check(reference, candidate, eval=eval, **options)
    if not report:
        lines = [report.explanation, *content.parity_lines(report), *content.remarks(report)]
        raise AssertionError("\n".join(map(content.printable, lines)))
    return report
