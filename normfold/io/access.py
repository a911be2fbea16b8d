"""Who may read a new file: nobody who could not read what it replaces, or what it was made from."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def statuses(paths: Iterable[Path]) -> list[os.stat_result]:
    """One for each mode and group that the existing files have."""
    found = {}
    for path in paths:
        with suppress(FileNotFoundError):
            status = path.stat()
            found[status.st_mode, status.st_gid] = status
    return list(found.values())


def with_their_folders(sources: Iterable[Path], destination: Path) -> list[Path]:
    """Also the folders that may shut others out of the sources, and not out of the destination."""
    shared, files = set(destination.resolve().parents), [path.resolve() for path in sources]
    return [*files, *{folder for path in files for folder in path.parents} - shared]


def inherit(path: Path, old: list[os.stat_result], sources: list[os.stat_result]) -> None:
    if path.stat().st_gid != old[0].st_gid:
        with suppress(OSError):  # We may not be in that group, which then loses its access.
            os.chown(path, -1, old[0].st_gid)
    mode, group = 0o777, path.stat().st_gid
    for status in old:
        mode &= status.st_mode if status.st_gid == group else status.st_mode & ~stat.S_IRWXG
    for status in sources:  # Only who may read counts: a read-only source gives a usual result.
        is_folder = stat.S_ISDIR(status.st_mode)
        by_group, by_others = (
            (stat.S_IXGRP, stat.S_IXOTH) if is_folder else (stat.S_IRGRP, stat.S_IROTH)
        )
        if not status.st_mode & (by_group if status.st_gid == group else by_others):
            mode &= ~stat.S_IRWXG
        if not status.st_mode & by_others:
            mode &= ~stat.S_IRWXO
    if mode != stat.S_IMODE(path.stat().st_mode):  # Some file systems refuse any chmod.
        path.chmod(mode)
