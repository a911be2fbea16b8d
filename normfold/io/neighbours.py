"""What is at and beside an output's path already, and must not be lost by writing there."""

import os
from collections import defaultdict
from functools import cached_property
from pathlib import Path

import onnx

from normfold.errors import InputError
from normfold.io import litter, load, protos


def model_at(path: Path) -> onnx.ModelProto | None:
    """The model in a file, less its weights; None if the file is missing or holds no model."""
    try:
        return load.parse(path)[0] if path.is_file() else None
    except InputError:
        return None


def data_files(path: Path) -> set[Path]:
    """The real paths of the data files that the model at `path` reads."""
    if (model := model_at(path)) is None:
        return set()
    external = filter(protos.is_external, protos.all_tensors(model))
    locations = {str(protos.external_entries(tensor).get("location")) for tensor in external}
    return {real(path.parent / name) for name in locations if "\0" not in name}


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises on a loop of links.


def _key(path: Path) -> str:
    """On macOS and Windows, names that differ only in case are one file."""
    return str(real(path)).casefold()


class Folder:
    """A folder that a command writes to. It is searched once, however many models go there."""

    def __init__(self, path: Path) -> None:
        """Removes what killed runs have left there."""
        self._path = real(path)
        litter.remove_abandoned(path, is_needed=lambda file: bool(self._readers[_key(file)]))

    def other_reader(self, data: Path, model: Path) -> Path | None:
        """Another model here than `model`, whatever its suffix, whose weights are in `data`."""
        for other in self._readers[_key(data)]:
            # A link to the model follows it when it is replaced.
            is_other = other.name != model.name and real(other) != self._path / model.name
            # It may have been replaced since the search.
            if is_other and _key(data) in map(_key, data_files(other)):
                return other
        return None

    @cached_property
    def _readers(self) -> dict[str, list[Path]]:
        readers = defaultdict(list)
        for path in sorted(self._path.iterdir()):
            if not litter.is_temporary(path):
                for data in data_files(path):
                    readers[_key(data)].append(path)
        return readers
