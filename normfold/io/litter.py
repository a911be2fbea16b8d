"""Temporary files, which go when their run ends or, if it is killed, with the next run there.

A run holds a lock on a file of its own for as long as it has any, which tells the living from
the dead.
"""

import json
import os
import re
import secrets
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

FOLDER_LOCK = ".normfold.lock"
_TEMPORARY = re.compile(r"(\.normfold(-[0-9a-f]{12})?)(-\d+)?\.(tmp|lock|list)")


class Litter:
    """The temporary files of one piece of work in one folder."""

    def __init__(self, folder: Path) -> None:
        self._stem = folder / f".normfold-{secrets.token_hex(6)}"
        self._lock = ExitStack()
        self._paths: list[Path] = []

    def new_path(self) -> Path:
        if not self._paths:
            with suppress(OSError):  # Where locks do not work, nobody takes our files either.
                self._lock.enter_context(locked(self._stem.with_suffix(".lock")))
        self._paths.append(Path(f"{self._stem}-{len(self._paths)}.tmp"))
        return self._paths[-1]

    def add(self, files: Iterable[tuple[Path, Path]]) -> None:
        """Files with ordinary names that are litter unless a model reads them.

        Each comes as its path, and the file that is there or is about to be renamed to it.
        """
        entries = [(path.name, *_stamp(file)) for path, file in files]
        self._paths.append(self._stem.with_suffix(".list"))
        self._paths[-1].write_text(json.dumps(entries), "utf-8")

    def remove(self, is_needed: Callable[[Path], bool]) -> None:
        _remove(self._paths, is_needed)
        self._lock.close()


@contextmanager
def locked(path: Path, *, blocking: bool = True) -> Iterator[None]:
    with FileLock(path, blocking=blocking):
        try:
            yield
        finally:
            with suppress(OSError):  # A process that waits notices, and locks a new file.
                path.unlink()


def is_temporary(path: Path) -> bool:
    return _TEMPORARY.fullmatch(path.name) is not None


def remove_abandoned(folder: Path, is_needed: Callable[[Path], bool]) -> None:
    by_run = defaultdict(list)
    with suppress(OSError):  # A folder may let us write without letting us look.
        for path in filter(is_temporary, folder.iterdir()):
            by_run[_TEMPORARY.sub(r"\1.lock", path.name)].append(path)
    for name, paths in by_run.items():
        # It fails if the run is alive, or another user's.
        with suppress(OSError), locked(folder / name, blocking=False):
            _remove([path for path in paths if path.name != name and _is_ours(path)], is_needed)


def _is_ours(path: Path) -> bool:
    """In a shared folder, another user's list could name our files."""
    return not hasattr(os, "geteuid") or os.geteuid() == os.lstat(path).st_uid


def _remove(paths: list[Path], is_needed: Callable[[Path], bool]) -> None:
    listed = [file for path in paths if path.suffix == ".list" for file in _listed(path)]
    for path in (*listed, *paths):
        with suppress(OSError):
            if path.is_dir():
                shutil.rmtree(path)
            elif path.exists() and not is_needed(path):
                path.unlink()


def _listed(path: Path) -> list[Path]:
    """The files on a list, but for those whose names others have taken since."""
    try:
        entries = json.loads(path.read_bytes())
        files = ((path.with_name(name), stamp) for name, *stamp in entries)
        return [file for file, stamp in files if file.exists() and _stamp(file) == stamp]
    except (OSError, ValueError, TypeError):  # The run was killed while it wrote the list.
        return []


def _stamp(path: Path) -> list[int]:
    status = os.lstat(path)
    return [status.st_ino, status.st_size, status.st_mtime_ns]
