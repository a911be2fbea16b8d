"""Reports as files, in the format that the suffix names."""

from collections.abc import Callable
from pathlib import Path

from normfold.errors import InputError
from normfold.io.staging import write_atomically
from normfold.options import PathLike
from normfold.records import Report
from normfold.report import html, json, junit, markdown, stale

_RENDERERS = {
    ".json": json.render,
    ".xml": junit.render,
    ".md": markdown.render,
    ".html": html.render,
}


def renderer(path: Path) -> Callable[[Report], str]:
    if (found := _RENDERERS.get(path.suffix.lower())) is None:
        raise InputError(f"cannot tell the format of {path}; end it in {', '.join(_RENDERERS)}")
    return found


def write_report(report: Report, *paths: PathLike) -> None:
    """Write a report as .json, .xml (JUnit), .md or .html."""
    for path in map(Path, paths):
        content = stale.sealed(renderer(path)(report).encode(), path)
        write_atomically(path, content, removed=stale.removed_from(path))


def read_report(path: PathLike) -> Report:
    """Open a JSON report written by this or any earlier release."""
    try:
        return json.parse(Path(path).read_bytes())
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise InputError(f"cannot read {path} as a normfold report: {error}") from None
