"""The one rule on where a command may write, applied before the work starts.

It replaces only what normfold wrote and nobody has changed, or what `-o` names, and never a file
that it reads.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

from normfold.errors import InputError
from normfold.inputs import files
from normfold.io import neighbours, staging
from normfold.io.neighbours import Folder
from normfold.io.stored_model import StoredModel
from normfold.options import Data, Settings
from normfold.report import stale
from normfold.report.files import renderer


class Destinations:
    """What one command reads, and the paths that it has claimed to write."""

    def __init__(self) -> None:
        self._read: set[tuple[int, ...]] = set()
        self._claimed: set[Path] = set()
        self._folders: dict[Path, Folder] = {}

    def spare(self, paths: Iterable[Path]) -> None:
        """The command reads these files."""
        self._read.update(_identity(path) for path in paths if path.exists())

    def spare_data(self, *given: Data | None) -> None:
        self.spare(path for data in given for path in files.paths(data))

    def begin(self, settings: Settings, *models: StoredModel) -> None:
        """Spare the models and what the options name, and claim the reports."""
        self.spare(path for model in models for path in model.origin.stamps)
        self.spare_data(settings.inputs, settings.custom_ops)
        self.claim_reports(settings.reports)

    def claim_reports(self, paths: Iterable[Path]) -> None:
        for path in dict.fromkeys(paths):
            renderer(path)
            self.claim(path, stale.is_own)

    def claim(
        self,
        path: Path,
        is_own: Callable[[Path], bool],
        way_out: str = "delete it, or choose another name",
        *,
        is_input: bool = False,
    ) -> None:
        """`is_own` knows our unchanged files of this kind. `is_input` is for a run in place."""
        staging.require_writable(path)
        if not is_input:
            self.require_unread(path)
        if (place := neighbours.real(path.parent) / path.name) in self._claimed:
            raise InputError(f"this command would write {path} twice; choose another name")
        self._claimed.add(place)
        self.folder(path.parent)
        if not (is_input or is_replaceable(path, is_own)):
            raise InputError(
                f"{path} exists, and normfold did not write it or it has changed since; {way_out}"
            )

    def require_unread(self, path: Path) -> None:
        if path.exists() and _identity(path) in self._read:
            raise InputError(f"cannot write {path}: this command reads it; choose another name")

    def folder(self, path: Path) -> Folder:
        """What killed runs have left in it goes when it is first asked for."""
        if (place := neighbours.real(path)) not in self._folders:
            self._folders[place] = Folder(path)
        return self._folders[place]


def is_replaceable(path: Path, is_own: Callable[[Path], bool]) -> bool:
    """An empty file holds nothing to lose, and is what `mktemp` makes."""
    with staging.naming_failures(path):
        return not path.exists() or not path.stat().st_size or is_own(path)


def _identity(path: Path) -> tuple[int, ...]:
    """The same under any spelling or symbolic link, but not for a hard link in another folder."""
    status, folder = path.stat(), neighbours.real(path).parent.stat()
    return status.st_dev, status.st_ino, folder.st_ino
