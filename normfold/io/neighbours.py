"""What is at and beside an output's path already, and must not be lost by writing there."""

import os
from pathlib import Path

import onnx

from normfold.errors import InputError
from normfold.io import load, protos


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


def other_reader(data: Path, model: Path) -> Path | None:
    """A model beside `model`, whatever its suffix, whose weights are in the file `data`."""
    for other in sorted(model.parent.iterdir()):
        # A link to the model follows it when it is replaced.
        is_other = other.name != model.name and real(other) != real(model.parent) / model.name
        if is_other and not other.name.startswith(".normfold") and real(data) in data_files(other):
            return other
    return None


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises on a loop of links.
