"""Read the user's inputs, one batch at a time, and hold them against what the model declares."""

import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx

from normfold.errors import InputError
from normfold.inputs import data_sets, fitting, polygraphy
from normfold.inputs.declared import declared_shape, required_inputs
from normfold.options import Data, Feeds

DYNAMIC_BATCH = 32  # Rows of calibration data that are run at once; it bounds memory.
_FORMS = (
    "give an .npz, a folder of .npz files or of test_data_set_N folders, NAME:FILE.npy, "
    "or Polygraphy's .json"
)


def described(feeds: Feeds) -> str:
    shapes = [f"{k} {list(v.shape)}" for k, v in feeds.items() if isinstance(v, np.ndarray)]
    return ", ".join([*shapes[:3], *["…"] * (len(shapes) > 3)]) or "no tensors"


def paths(data: Data | None) -> list[Path]:
    """The files that the data may be read from. An iterator is not looked into."""
    items = data if isinstance(data, list | tuple | set) else [data]
    found = []
    for text in (os.fspath(item) for item in items if isinstance(item, str | os.PathLike)):
        tails = [text, *(text[at + 1 :] for at, letter in enumerate(text) if letter == ":")]
        for path in map(Path, tails):
            if path.is_dir():
                found += _files_in(path, ".npz")
                found += (file for one in data_sets.sets_in(path) for file in one.glob("*.pb"))
            elif path.is_file():
                found.append(path)
    return found


def batches(
    data: Data, model: onnx.ModelProto, *, split: bool = False, notes: list[str] | None = None
) -> Iterator[Feeds]:
    """Files with more rows than a fixed batch are cut into batches; with `split`, all long ones.

    `notes` gets a sentence on whatever in the data is not used.
    """
    found, declared = False, {info.name: info.type for info in model.graph.input}
    for label, feeds in _Reader(model, split, [] if notes is None else notes).read(data):
        found = True
        yield {
            name: fitting.fitted(value, declared[name], f"'{name}' in {label}")
            for name, value in feeds.items()
        }
    if not found:
        raise InputError(f"the data holds no batch; {_FORMS}")


def _files_in(folder: Path, suffix: str) -> list[Path]:
    found = (path for path in folder.iterdir() if path.suffix.lower() == suffix)
    visible = (path for path in found if not path.name.startswith("."))
    return sorted(visible, key=data_sets.in_counting_order)


class _Stream:
    """An array in NumPy's file format, read some rows at a time. Never unpickles."""

    def __init__(self, file: IO[bytes], label: str) -> None:
        old = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        self.shape, self.by_columns, self.dtype = read(file)
        self._file, self._label = file, label

    def read(self, rows: int | None) -> Any:
        if self.dtype.hasobject:
            raise InputError(
                f"{self._label} holds pickled objects, which normfold never loads; "
                "save plain arrays"
            )
        shape = self.shape if rows is None else (rows, *self.shape[1:])
        raw = self._file.read(math.prod(shape) * self.dtype.itemsize)
        array = np.frombuffer(raw, self.dtype).reshape(shape, order="F" if self.by_columns else "C")
        return array.astype(self.dtype.newbyteorder("="), order="C")


class _Reader:
    """Reads every form of data that --inputs takes, a batch at a time."""

    def __init__(self, model: onnx.ModelProto, split: bool, notes: list[str]) -> None:
        self._model, self._inputs = model, required_inputs(model)
        self._split, self._notes = split, notes

    def read(self, data: Data) -> Iterator[tuple[str, Feeds]]:
        named: dict[str, list[Path]] = {}
        items = [data] if isinstance(data, Mapping | str | os.PathLike) else data
        for number, item in enumerate(items):
            if isinstance(item, Mapping):
                yield self._batch(f"batch {number}", item)
            elif not isinstance(item, str | os.PathLike):
                raise InputError(f"batch {number} is no dict of arrays by input name; make it one")
            elif (path := Path(item)).is_dir():
                yield from self._folder(path)
            elif path.suffix.lower() == ".pb":
                raise InputError(f"{path} is a single tensor; give the folder that it is in")
            elif path.suffix.lower() == ".json":
                yield from (self._batch(str(path), batch) for batch in polygraphy.read(path))
            elif path.suffix.lower() == ".npy":
                name, file = self._named(str(item))
                named.setdefault(name, []).append(file)
            else:
                yield from self._files(path, {})
        yield from self._single_arrays(named)

    def _single_arrays(self, named: dict[str, list[Path]]) -> Iterator[tuple[str, Feeds]]:
        """The first .npy file of each input makes one batch, the second the next, and so on."""
        if len(set(map(len, named.values()))) > 1:
            counts = ", ".join(f"{len(paths)} for '{name}'" for name, paths in named.items())
            raise InputError(
                f"the .npy files do not make whole batches: {counts}; give as many for each input"
            )
        for paths in zip(*named.values()):
            yield from self._files(paths[0], dict(zip(named, paths)))

    def _named(self, text: str) -> tuple[str, Path]:
        if Path(text).exists() and len(self._inputs) == 1:
            return self._inputs[0].name, Path(text)
        names = [info.name for info in self._inputs if text.startswith(f"{info.name}:")]
        name = max(names, key=len, default=text.partition(":")[0])
        if name == text:
            raise InputError(f"{text} does not exist, or needs an input's name; {_FORMS}")
        return name, Path(text[len(name) + 1 :])

    def _folder(self, folder: Path) -> Iterator[tuple[str, Feeds]]:
        sets = data_sets.sets_in(folder)
        for path in sets:
            yield self._batch(str(path), data_sets.read(path, "input", self._inputs))
        if any(any(path.glob("output_*.pb")) for path in sets):
            self._notes.append(
                f"The expected outputs in {folder} were not used; to judge by them, "
                "give that folder to `normfold check` as the reference."
            )
        archives = _files_in(folder, ".npz")
        if not sets and not archives:
            raise InputError(f"{folder} holds no batch (its .npy files are not read); {_FORMS}")
        if _files_in(folder, ".npy"):
            self._notes.append(f"The .npy files in {folder} were not used; name each of them.")
        for path in archives:
            yield from self._files(path, {})

    def _batch(self, label: str, given: Mapping[str, Any]) -> tuple[str, Feeds]:
        values = {name: fitting.as_value(value) for name, value in given.items()}
        # A sequence has no one shape, and is taken only by its name.
        arrays = {n: v if hasattr(v, "shape") else np.empty(0, object) for n, v in values.items()}
        return label, {name: values[key] for key, name in self._assigned(arrays, label).items()}

    def _assigned(self, arrays: Mapping[str, fitting.Shaped], label: str) -> dict[str, str]:
        found = fitting.assign(arrays, self._model, label)
        if spare := ", ".join(f"'{name}'" for name in arrays if name not in found):
            self._notes.append(
                f"These arrays are no inputs of the model, and were not used: {spare}."
            )
        return found

    def _files(self, path: Path, named: dict[str, Path]) -> Iterator[tuple[str, Feeds]]:
        try:
            with ExitStack() as stack:
                files: dict[str, IO[bytes]]
                files = {name: stack.enter_context(npy.open("rb")) for name, npy in named.items()}
                if not named:
                    archive = stack.enter_context(zipfile.ZipFile(path))
                    files = {m.removesuffix(".npy"): archive.open(m) for m in archive.namelist()}
                streams = {
                    name: _Stream(file, f"'{name}' in {path}") for name, file in files.items()
                }
                streams = {
                    name: streams[key] for key, name in self._assigned(streams, str(path)).items()
                }
                for rows in self._cuts(streams):
                    yield str(path), {name: stream.read(rows) for name, stream in streams.items()}
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}; {_FORMS}") from None
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
            raise InputError(f"{path} is damaged or was not saved by NumPy; {_FORMS}") from None

    def _cuts(self, streams: dict[str, _Stream]) -> list[int | None]:
        shapes = {info.name: declared_shape(info.type) or [] for info in self._inputs}
        if any(len(s.shape) < len(shapes.get(name, ())) for name, s in streams.items()):
            return [None]  # It lacks the batch axis.
        lengths = {s.shape[0] if s.shape and not s.by_columns else 0 for s in streams.values()}
        firsts = [(declared_shape(info.type) or [1])[0] for info in self._inputs]
        fixed = {size if isinstance(size, int) else None for size in firsts}
        if len(lengths) != 1 or len(fixed) != 1 or not (rows := lengths.pop()):
            return [None]
        if size := fixed.pop():
            return [None] if rows % size else [size] * (rows // size)
        step = DYNAMIC_BATCH if self._split else rows
        return [min(step, rows - start) for start in range(0, rows, step)]
