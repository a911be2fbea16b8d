"""Reports of earlier runs, which a pipeline could take for those of a run that failed."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from normfold.errors import ParityError
from normfold.options import PathLike

_TITLE = "normfold (optimize|check|record|inspect|bench): "
# How each format has begun in every release.
_OPENINGS = {
    ".json": r'\{\s*"format_version": \d+,\s*"command": "\w+",\s*"reference": \{',
    ".xml": rf'<\?xml [^>]*>\s*<testsuites>\s*<testsuite name="{_TITLE}',
    ".md": rf"## {_TITLE}.*\n\n(\*\*|> \[!WARNING\]|\| )",
    ".html": rf'<!doctype html><html lang="en"><head>(<meta [^>]*>\n){{3}}<title>{_TITLE}',
}
_MARKDOWN_LINE = re.compile(r"(\*\*.*\*\*|> .*|\| .* \||- .*|</?details>.*)?\n?")
_HEAD_LENGTH = 2**16  # Room for a title with two of the longest paths, escaped.

_Removal = tuple[Path, os.stat_result]
_REMOVALS: ContextVar[tuple[_Removal, ...]] = ContextVar("removals", default=())


def remove(reports: Iterable[PathLike], models: Iterable[object]) -> list[_Removal]:
    """Files that are no reports stay, as do the `models`, which may be JSON too."""
    spared = {os.path.realpath(item) for item in models if isinstance(item, str | os.PathLike)}
    removals = []
    for path in map(Path, reports):
        if path.suffix.lower() not in _OPENINGS or os.path.realpath(path) in spared:
            continue
        with suppress(OSError):  # There is none, or writing there will fail with a message.
            if path.is_file() and _is_report(path):
                removals.append((path.absolute(), path.stat()))
                path.unlink()
    return removals


def removed_from(path: Path) -> list[os.stat_result]:
    """What the current run removed from a path, so that a private report stays private."""
    return [status for place, status in _REMOVALS.get() if place == path.absolute()]


def _is_report(path: Path) -> bool:
    suffix = path.suffix.lower()
    with path.open(encoding="utf-8", errors="replace") as file:
        if not re.match(_OPENINGS[suffix], file.read(_HEAD_LENGTH)):
            return False
        file.seek(0)
        file.readline()
        # Notes can have the same heading, or go on below a pasted report.
        return suffix != ".md" or all(map(_MARKDOWN_LINE.fullmatch, file))


@contextmanager
def removed(reports: list[PathLike], *models: object) -> Iterator[None]:
    """Before the work, in case it is killed; and again if it fails after writing some reports."""
    token = _REMOVALS.set((*_REMOVALS.get(), *remove(reports, models)))
    try:
        yield
    except ParityError:  # Its reports say what went wrong.
        raise
    except BaseException:
        remove(reports, models)
        raise
    finally:
        _REMOVALS.reset(token)
