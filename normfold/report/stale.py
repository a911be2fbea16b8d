"""Reports of earlier runs, which a pipeline could take for those of a run that failed."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from normfold.errors import ParityError
from normfold.io import seals
from normfold.options import PathLike

_TITLE = "normfold (optimize|check|record|inspect|bench): "
# Up to release 0.2.0 reports had no seal, and are known by their layout.
_UNSEALED = {
    ".json": r'\{\s*"format_version": \d+,\s*"command": "\w+",\s*"reference": \{'
    r'(?s:.*)"normfold": "0\.[12]\.0"(?s:.*)\}\n',
    ".xml": rf'<\?xml [^>]*>\s*<testsuites>\s*<testsuite name="{_TITLE}(?s:.*)</testsuites>\n',
    ".md": rf"## {_TITLE}.*\n\n(?=\*\*|> \[!WARNING\]|\| )"
    r"((\*\*.*\*\*|> .*|\| .* \||- .*|</?details>.*)?\n)*+",
    ".html": r'<!doctype html><html lang="en"><head>(<meta [^>]*>\n){3}'
    rf"<title>{_TITLE}(?s:.*)</html>\n",
}
_MAX_BYTES = 1 << 30  # No report is so large, so such a file is not read.

_Removal = tuple[Path, os.stat_result]
_REMOVALS: ContextVar[tuple[_Removal, ...]] = ContextVar("removals", default=())


def remove(reports: Iterable[PathLike], models: Iterable[object]) -> list[_Removal]:
    """Files that are no reports stay, as do the `models`, which may be JSON too."""
    spared = {os.path.realpath(item) for item in models if isinstance(item, str | os.PathLike)}
    removals = []
    for path in map(Path, reports):
        if path.suffix.lower() not in _UNSEALED or os.path.realpath(path) in spared:
            continue
        with suppress(OSError):  # There is none, or writing there will fail with a message.
            if path.is_file() and is_own(path):
                removals.append((path.absolute(), path.stat()))
                path.unlink()
    return removals


def removed_from(path: Path) -> list[os.stat_result]:
    """What the current run removed from a path, so that a private report stays private."""
    return [status for place, status in _REMOVALS.get() if place == path.absolute()]


def sealed(content: bytes, path: Path) -> bytes:
    return seals.sealed(content, _spelling(path))


def is_own(path: Path) -> bool:
    """Whether the file is a report that nobody has changed, but for git its line ends."""
    if path.stat().st_size > _MAX_BYTES:
        return False
    content = path.read_bytes().replace(b"\r\n", b"\n")
    if seals.is_intact(content, _spelling(path)):
        return True
    return bool(re.fullmatch(_UNSEALED[path.suffix.lower()], content.decode(errors="replace")))


def _spelling(path: Path) -> seals.Spelling:
    return seals.as_blanks if path.suffix.lower() == ".json" else seals.as_comment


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
