"""Write a file under a temporary name, so that its real name only ever holds a whole one."""

import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from normfold.errors import InputError


class Stage:
    """Temporary files beside a destination. Those in `litter` go, however the work ends."""

    def __init__(self, destination: Path, sources: Iterable[Path] = ()) -> None:
        self._destination, self._sources = destination, _statuses(sources)
        self.litter: set[Path] = set()

    def new_path(self) -> Path:
        path = self._destination.with_name(f".normfold-{secrets.token_hex(6)}.tmp")
        self.litter.add(path)
        return path

    @contextmanager
    def writing(
        self, replaced: Iterable[Path] = (), removed: Iterable[os.stat_result] = ()
    ) -> Iterator[tuple[IO[bytes], Path]]:
        """A new file, no more readable than the destination, the sources, or what it replaces."""
        path, old = self.new_path(), [*_statuses([self._destination, *replaced]), *removed]
        if self._sources and not old:
            old = [self._usual_access()]
        # Whoever opens a file while it is public can still read it once it is private.
        with open(path, "xb", opener=partial(os.open, mode=0o600 if old else 0o666)) as file:
            if old:
                _inherit_access(path, old, self._sources)
            yield file, path
            file.flush()
            os.fsync(file.fileno())

    def _usual_access(self) -> os.stat_result:
        """That of an empty file, as the umask cannot be read without changing it."""
        probe = self.new_path()
        probe.touch(exist_ok=False)
        status = probe.stat()
        probe.unlink()
        return status


def _statuses(paths: Iterable[Path]) -> list[os.stat_result]:
    found = []
    for path in paths:
        with suppress(FileNotFoundError):
            found.append(path.stat())
    return found


def _inherit_access(path: Path, old: list[os.stat_result], sources: list[os.stat_result]) -> None:
    if path.stat().st_gid != old[0].st_gid:
        with suppress(OSError):  # We may not be in that group, which then loses its access.
            os.chown(path, -1, old[0].st_gid)
    mode, group = 0o777, path.stat().st_gid
    for status in old:
        mode &= status.st_mode if status.st_gid == group else status.st_mode & ~stat.S_IRWXG
    for status in sources:  # Only who may read counts: a read-only source gives a usual result.
        if not status.st_mode & (stat.S_IRGRP if status.st_gid == group else stat.S_IROTH):
            mode &= ~stat.S_IRWXG
        if not status.st_mode & stat.S_IROTH:
            mode &= ~stat.S_IRWXO
    if mode != stat.S_IMODE(path.stat().st_mode):  # Some file systems refuse any chmod.
        path.chmod(mode)


@contextmanager
def staging(destination: Path, sources: Iterable[Path] = ()) -> Iterator[Stage]:
    stage = Stage(destination, sources)
    try:
        yield stage
    except OSError as error:
        raise InputError(
            f"cannot write {destination}: {error.strerror}; choose another place or make room"
        ) from None
    finally:
        for path in stage.litter:
            with suppress(OSError):
                path.unlink()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other normfold processes from swapping files in this folder at the same time."""
    from filelock import FileLock  # Slow to import, and only a model with a data file needs it.

    path = folder / ".normfold.lock"
    with FileLock(path):
        try:
            yield
        finally:
            with suppress(OSError):  # A process that waits notices, and locks a new file.
                path.unlink()


def require_writable(path: Path) -> None:
    """Fail now, rather than after the work is done."""
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is a folder or a device; name a file")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist; create it")
    with staging(path) as stage:
        stage.new_path().touch(exist_ok=False)


def write_atomically(path: Path, content: bytes, removed: Iterable[os.stat_result] = ()) -> None:
    """The file is no more readable than those that were `removed` from the path before."""
    with staging(path) as stage:
        with stage.writing(removed=removed) as (file, written):
            file.write(content)
        written.replace(path)
