"""Read the user's inputs, one batch at a time, and hold them against what the model declares."""

import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from normfold.errors import InputError
from normfold.io import protos
from normfold.options import Data, Feeds

DYNAMIC_BATCH = 32  # Rows of calibration data that are run at once; it bounds memory.
_FORMS = "give an .npz, a folder of .npz files or of test_data_set_N folders, or NAME:FILE.npy"


def required_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    defaults = {tensor.name for tensor in model.graph.initializer}
    return [info for info in model.graph.input if info.name not in defaults]


def declared_shape(kind: onnx.TypeProto) -> list[int | str] | None:
    """Each dimension's size, or else its name, which may be empty."""
    if not kind.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else str(dim.dim_param)
        for dim in kind.tensor_type.shape.dim
    ]


def described(feeds: Feeds) -> str:
    shapes = [f"{k} {list(v.shape)}" for k, v in feeds.items() if isinstance(v, np.ndarray)]
    return ", ".join([*shapes[:3], *["…"] * (len(shapes) > 3)]) or "no tensors"


def holds(data: Data | None, path: Path) -> bool:
    """Whether the file is one that the data is read from."""
    items = data if isinstance(data, list | tuple) else [data]
    for text in (os.fspath(item) for item in items if isinstance(item, str | os.PathLike)):
        tails = [text, *(text[at + 1 :] for at, letter in enumerate(text) if letter == ":")]
        is_inside = path.suffix.lower() in (".npz", ".pb") and path.is_file()
        places = [path.resolve(), *(path.absolute().parents[:2] if is_inside else ())]
        if {Path(tail).resolve() for tail in tails} & {place.resolve() for place in places}:
            return True
    return False


def batches(data: Data, model: onnx.ModelProto, *, split: bool = False) -> Iterator[Feeds]:
    """Files with more rows than a fixed batch are cut into batches; with `split`, all long ones."""
    found = False
    for label, feeds in _Reader(model, split).read(data):
        found = True
        yield _checked(feeds, model, label)
    if not found:
        raise InputError(f"the data holds no batch (a folder's .npy files are not read); {_FORMS}")


class _Stream:
    """An array in NumPy's file format, read some rows at a time. Never unpickles."""

    def __init__(self, file: IO[bytes], label: str) -> None:
        old = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        self.shape, self.by_columns, self._dtype = read(file)
        self._file = file
        if self._dtype.hasobject:
            raise InputError(
                f"{label} holds pickled objects, which normfold never loads; save plain arrays"
            )

    def read(self, rows: int | None) -> Any:
        shape = self.shape if rows is None else (rows, *self.shape[1:])
        raw = self._file.read(math.prod(shape) * self._dtype.itemsize)
        array = np.frombuffer(raw, self._dtype).reshape(
            shape, order="F" if self.by_columns else "C"
        )
        return array.astype(self._dtype.newbyteorder("="), order="C")


class _Reader:
    """Reads every form of data that --inputs takes, a batch at a time."""

    def __init__(self, model: onnx.ModelProto, split: bool) -> None:
        self._inputs, self._split = required_inputs(model), split

    def read(self, data: Data) -> Iterator[tuple[str, Feeds]]:
        named: dict[str, Path] = {}
        items = [data] if isinstance(data, Mapping | str | os.PathLike) else data
        for number, item in enumerate(items):
            if isinstance(item, Mapping):
                yield f"batch {number}", dict(item)
            elif not isinstance(item, str | os.PathLike):
                raise InputError(f"batch {number} is no dict of arrays by input name; make it one")
            elif (path := Path(item)).is_dir():
                yield from self._folder(path)
            elif path.suffix.lower() == ".pb":
                raise InputError(f"{path} is a single tensor; give the folder that it is in")
            elif path.suffix.lower() == ".npy":
                named.update([self._named(str(item))])
            else:
                yield from self._files(path, {})
        if named:
            yield from self._files(next(iter(named.values())), named)

    def _named(self, text: str) -> tuple[str, Path]:
        if Path(text).exists() and len(self._inputs) == 1:
            return self._inputs[0].name, Path(text)
        names = [info.name for info in self._inputs if text.startswith(f"{info.name}:")]
        name = max(names, key=len, default=text.partition(":")[0])
        if name == text:
            raise InputError(f"{text} does not exist, or needs an input's name; {_FORMS}")
        return name, Path(text[len(name) + 1 :])

    def _folder(self, folder: Path) -> Iterator[tuple[str, Feeds]]:
        if any(folder.glob("input_*.pb")):
            yield str(folder), self._test_data(folder)
            return
        for path in sorted(folder.iterdir(), key=_in_counting_order):
            if path.name.startswith("test_data_set_") and path.is_dir():
                yield str(path), self._test_data(path)
            elif path.suffix.lower() == ".npz" and not path.name.startswith("."):
                yield from self._files(path, {})

    def _test_data(self, folder: Path) -> Feeds:
        feeds = {}
        names = [info.name for info in self._inputs]
        for index, path in enumerate(sorted(folder.glob("input_*.pb"), key=_in_counting_order)):
            try:
                tensor = onnx.load_tensor(path)
                if protos.is_external(tensor):
                    raise ValueError("its data is in another file")
                name = tensor.name if tensor.name in names or index >= len(names) else names[index]
                feeds[name] = onnx.numpy_helper.to_array(tensor)
            except (OSError, DecodeError, ValueError, TypeError, KeyError) as error:
                raise InputError(
                    f"cannot read {path} as a tensor: {error}; save it again"
                ) from None
        return feeds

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
                for rows in self._cuts(streams):
                    yield str(path), {name: stream.read(rows) for name, stream in streams.items()}
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}; {_FORMS}") from None
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
            raise InputError(f"{path} is damaged or was not saved by NumPy; {_FORMS}") from None

    def _cuts(self, streams: dict[str, _Stream]) -> list[int | None]:
        lengths = {s.shape[0] if s.shape and not s.by_columns else 0 for s in streams.values()}
        firsts = [(declared_shape(info.type) or [1])[0] for info in self._inputs]
        fixed = {size if isinstance(size, int) else None for size in firsts}
        if len(lengths) != 1 or len(fixed) != 1 or not (rows := lengths.pop()):
            return [None]
        if size := fixed.pop():
            return [None] if rows % size else [size] * (rows // size)
        step = DYNAMIC_BATCH if self._split else rows
        return [min(step, rows - start) for start in range(0, rows, step)]


def _in_counting_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), path.name)


def _checked(feeds: Feeds, model: onnx.ModelProto, label: str) -> Feeds:
    declared = {info.name: info.type for info in model.graph.input}
    needed = [info for info in required_inputs(model) if not info.type.HasField("optional_type")]
    unknown = [name for name in feeds if name not in declared]
    missing = [info.name for info in needed if info.name not in feeds]
    if unknown or missing:
        problems = [f"has '{name}', which is no input of the model" for name in unknown[:1]]
        problems += [f"lacks the input '{name}'" for name in missing[:1]]
        names = ", ".join(f"'{info.name}'" for info in needed)
        raise InputError(f"{label} {', and '.join(problems)}; save exactly the arrays {names}")
    return {
        name: _checked_array(value, declared[name], f"'{name}' in {label}")
        if declared[name].HasField("tensor_type")
        else value
        for name, value in feeds.items()
    }


def _checked_array(value: Any, kind: onnx.TypeProto, label: str) -> Any:
    is_torch = hasattr(value, "detach")
    array, shape = np.asarray(value.detach().cpu() if is_torch else value), declared_shape(kind)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type or 1)
    if dtype.name == "bfloat16" and array.dtype.str == "|V2":  # What np.save makes of it.
        array = array.view(dtype)
    stands_in = (dtype.name, array.dtype.kind) == ("object", "U") or (
        (dtype.name, array.dtype.name) == ("bfloat16", "float32")
    )
    if array.dtype != dtype and not stands_in:
        raise InputError(
            f"{label} is {array.dtype}, and the model takes {dtype}; convert it with .astype()"
        )
    if shape is not None and not fits(array.shape, shape):
        only_rows = array.ndim == len(shape) and fits(array.shape[1:], shape[1:])
        advice = f", so give a multiple of {shape[0]} rows" if only_rows else ""
        raise InputError(
            f"{label} has the shape {list(array.shape)}; the model takes {shape}{advice}"
        )
    return array.astype(dtype, copy=False)


def fits(sizes: tuple[int, ...], declared: list[int | str]) -> bool:
    pairs = zip(sizes, declared)
    return len(sizes) == len(declared) and all(isinstance(b, str) or a == b for a, b in pairs)
