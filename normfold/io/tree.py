"""The files of an export: all that lie in a folder or below it, through links too."""

from dataclasses import dataclass, field
from pathlib import Path

from normfold.errors import InputError
from normfold.io.neighbours import real


@dataclass
class Tree:
    """Its paths are relative to `folder`. Hidden folders are listed, but not entered."""

    folder: Path
    files: list[Path] = field(default_factory=list)
    hidden: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # On the links that were not followed.

    @classmethod
    def of(cls, folder: Path, without: Path) -> "Tree":
        """The folder `without` is left out, should it lie inside."""
        tree = cls(folder)
        tree._add(Path(), [real(folder)], real(without))
        return tree

    @property
    def models(self) -> list[Path]:
        return [name for name in self.files if is_model(name)]

    def _add(self, inner: Path, way: list[Path], without: Path) -> None:
        """`way` has the real paths of the folders that lead here, and of this one."""
        try:
            names = sorted(inner / path.name for path in (self.folder / inner).iterdir())
        except OSError as error:
            raise InputError(
                f"cannot read {self.folder / inner}: {error.strerror}; check its permissions"
            ) from None
        for name in names:
            path = self.folder / name
            if name.name.startswith("."):
                self.hidden.append(name)
            elif path.is_file() or (is_model(name) and not path.is_dir()):
                self.files.append(name)
            elif not path.is_dir():
                self.notes.append(f"{path} is a broken link or no ordinary file, and was skipped.")
            elif any(above.is_relative_to(real(path)) for above in way):
                self.notes.append(f"{path} links to a folder that it lies in, and was skipped.")
            elif real(path) != without:
                self._add(name, [*way, real(path)], without)


def is_model(name: Path) -> bool:
    return name.suffix.lower() == ".onnx"
