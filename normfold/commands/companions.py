"""The files beside an export's models, such as its configuration, which their loaders need."""

import filecmp
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from normfold.commands.destinations import Destinations, is_replaceable
from normfold.errors import InputError
from normfold.io import load, neighbours, seals, staging
from normfold.io.tree import Tree, is_model
from normfold.records import Part

MAX_BYTES = 64 << 20  # The largest tokenizers take about half of this.
_WEIGHTS = frozenset(
    {".bin", ".ckpt", ".data", ".engine", ".gguf", ".h5", ".hdf5", ".keras", ".mlmodel"}
    | {".msgpack", ".onnx_data", ".ort", ".ot", ".pb", ".pdiparams", ".pdparams", ".plan"}
    | {".pt", ".pt2", ".pth", ".safetensors", ".tflite", ".weights"}
)
_NAMED = 8  # Files that a note names; the others are counted.
_COPIED = "Copied from {}"
_LEFT = "Left out of {}, as "
_KEPT = "Not replaced in {}, as normfold did not copy them or they have changed since"


class Companions:
    """Those of one folder that was given, and what becomes of each."""

    def __init__(self, tree: Tree, output: Path) -> None:
        self._tree, self._output = tree, output
        self._by_fate: dict[str, list[Path]] = defaultdict(list)
        self._by_fate[_LEFT + "hidden"] += tree.hidden
        models = [tree.folder / name for name in tree.models]
        self._homes = {folder for model in models for folder in neighbours.real(model).parents}
        rewritten = {data for model in models for data in neighbours.data_files(model)}
        others = [
            name
            for name in tree.files
            if not is_model(name) and neighbours.real(tree.folder / name) not in rewritten
        ]
        self._weights = {name for name in others if _holds_weights(tree.folder / name)}
        with_models = {folder for name in tree.models for folder in name.parents}
        self._checkpoints = {name.parent for name in self._weights} - with_models
        self._wanted = []
        for name in others:
            if cause := self._objection(name):
                self._by_fate[_LEFT + cause].append(name)
            else:
                self._wanted.append(name)

    @property
    def sources(self) -> list[Path]:
        return [self._tree.folder / name for name in self._wanted]

    def _objection(self, name: Path) -> str | None:
        path = neighbours.real(self._tree.folder / name)
        if name in self._weights or not self._checkpoints.isdisjoint(name.parents):
            return "weights or parts of a checkpoint"
        if any(p.name.startswith(".") for p in (path, *path.parents) if p not in self._homes):
            return "hidden"  # A link that leads to such a file.
        if path.stat().st_size > MAX_BYTES:
            return f"larger than {MAX_BYTES >> 20} MiB"
        return None

    def copy(self, destinations: Destinations) -> Iterator[Part]:
        """Yields the files that could not be copied."""
        for name in self._wanted:
            try:
                self._by_fate[self._copy(name, destinations)].append(name)
            except InputError as error:
                yield Part(name.as_posix(), None, str(error))

    def _copy(self, name: Path, destinations: Destinations) -> str:
        source, path = self._tree.folder / name, self._output / name
        if not os.access(source, os.R_OK):
            raise InputError(f"cannot read {source}; check its permissions")
        staging.make_folder(path.parent)
        with staging.staging(path, [source]) as stage:
            if path.is_file() and filecmp.cmp(source, path, shallow=False):
                return _COPIED
            if not is_replaceable(path, seals.has_its_time):
                return _KEPT
            destinations.claim(path, seals.has_its_time)
            with stage.writing() as (file, written), source.open("rb") as original:
                shutil.copyfileobj(original, file)
            seals.seal_by_time(written)
            written.replace(path)
        return _COPIED

    def notes(self) -> Iterator[str]:
        for fate, names in sorted(self._by_fate.items()):
            folder = self._output if fate == _KEPT else self._tree.folder
            listed = ", ".join(name.as_posix() for name in names[:_NAMED])
            more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
            if names:
                yield f"{fate.format(folder)}: {listed}{more}."


def _holds_weights(path: Path) -> bool:
    """Any of its suffixes counts, as the index of a checkpoint is of no use without it."""
    if _WEIGHTS.intersection(map(str.lower, path.suffixes)):
        return True
    is_readable_text = load.text_format(path) is not None  # Most are JSON, and no model.
    return not is_readable_text and neighbours.model_at(path) is not None
