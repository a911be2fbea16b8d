"""Write a file under a temporary name, so that its real name only ever holds a whole one."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from normfold.errors import InputError
from normfold.io import access
from normfold.io.litter import Litter


class Stage:
    """Temporary files beside a destination, no more readable than it or the sources."""

    def __init__(self, destination: Path, sources: Iterable[Path] = ()) -> None:
        self._destination, self._sources = destination, access.statuses(sources)
        self.litter = Litter(destination.parent)

    @contextmanager
    def writing(
        self, replaced: Iterable[Path] = (), removed: Iterable[os.stat_result] = ()
    ) -> Iterator[tuple[IO[bytes], Path]]:
        """A new file, which is also no more readable than those that it takes the place of."""
        path = self.litter.new_path()
        old = [*access.statuses([self._destination, *replaced]), *removed]
        if self._sources and not old:
            old = [self._usual_access()]
        # Whoever opens a file while it is public can still read it once it is private.
        with open(path, "xb", opener=partial(os.open, mode=0o600 if old else 0o666)) as file:
            if old:
                access.inherit(path, old, self._sources)
            yield file, path
            file.flush()
            os.fsync(file.fileno())

    def _usual_access(self) -> os.stat_result:
        """That of an empty file, as the umask cannot be read without changing it."""
        probe = self.litter.new_path()
        probe.touch(exist_ok=False)
        return probe.stat()


@contextmanager
def staging(
    destination: Path,
    sources: Iterable[Path] = (),
    is_needed: Callable[[Path], bool] = lambda path: False,
) -> Iterator[Stage]:
    """The stage's litter goes however the work ends, but for what `is_needed` then."""
    with naming_failures(destination):
        stage = Stage(destination, sources)
        try:
            yield stage
        finally:
            stage.litter.remove(is_needed)


@contextmanager
def naming_failures(destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # Windows refuses to replace a file that is read-only, or open in another program.
        is_refused = isinstance(error, PermissionError)
        way_out = "see who may write it or has it open" if is_refused else "make room"
        raise InputError(
            f"cannot write {destination}: {error.strerror}; {way_out}, or choose another place"
        ) from None


def make_folder(path: Path) -> None:
    with naming_failures(path):
        path.mkdir(parents=True, exist_ok=True)


def require_writable(path: Path) -> None:
    """Fail now, rather than after the work is done."""
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is a folder or a device; name a file")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist; create it")
    with staging(path) as stage:
        stage.litter.new_path().touch(exist_ok=False)


def write_atomically(
    path: Path,
    content: bytes,
    *,
    sources: Iterable[Path] = (),
    removed: Iterable[os.stat_result] = (),
) -> None:
    """The file is no more readable than its `sources`, or what was `removed` from the path."""
    with staging(path, sources) as stage:
        with stage.writing(removed=removed) as (file, written):
            file.write(content)
        written.replace(path)
