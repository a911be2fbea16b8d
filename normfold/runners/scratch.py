"""A folder in TMPDIR for changed weights and for activations that wait their turn."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

from normfold.errors import InputError
from normfold.io import litter
from normfold.io.tensors import Array, Tensor

_IN_MEMORY = 1 << 16  # Bytes, up to which a file would cost more than it saves.


class Scratch:
    """A full disk here is an error of the whole command: it says nothing about any one check."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._numbers = itertools.count()
        self._spilled: dict[int, tuple[Tensor, Path, int]] = {}  # With the tensor, so its id stays.
        self._weight_files: list[Path] = []
        self._model_file: Path | None = None

    @cached_property
    def folder(self) -> Path:
        with _needing_room():
            place = Path(tempfile.gettempdir()).resolve()
            litter.remove_abandoned(place, is_needed=Path.is_file)  # Files may be weights.
            own = litter.Litter(place)
            self._cleanup.callback(own.remove, lambda path: False)
            (folder := own.new_path()).mkdir(mode=0o700)
        return folder

    @cached_property
    def drive(self) -> str:
        """That of `folder`, which is not made for this. Empty on systems without drives."""
        return Path(tempfile.gettempdir()).resolve().drive

    def keep(self, array: Array) -> Path:
        """A new file for `numpy.load`."""
        path = self.folder / f"{next(self._numbers)}.npy"
        with _needing_room():
            np.save(path, array)
        return path

    def keep_if_large(self, value: Any) -> Any:
        """The value, or its file; `fetched` takes either."""
        is_large = isinstance(value, np.ndarray) and value.nbytes > _IN_MEMORY
        return self.keep(value) if is_large and value.dtype.kind in "fiub" else value

    def model_file(self, content: bytes) -> Path:
        """A new file beside the spilled weights, which the next call removes."""
        if self._model_file is not None:
            with suppress(OSError):  # On Windows a session may hold it.
                self._model_file.unlink()
        self._model_file = self.folder / f"{next(self._numbers)}.onnx"
        with _needing_room():
            self._model_file.write_bytes(content)
        return self._model_file

    def spill(self, weight: Tensor) -> tuple[Path, int]:
        """The file and the offset at which the weight's bytes lie. Each is written only once."""
        if id(weight) not in self._spilled:
            with _needing_room(), self._open_for_weights() as file:
                offset = file.seek(-(-file.seek(0, os.SEEK_END) // 64) * 64)
                weight.tofile(file)  # type: ignore[attr-defined]
            self._spilled[id(weight)] = weight, Path(file.name), offset
        return self._spilled[id(weight)][1:]

    def _open_for_weights(self) -> IO[bytes]:
        """The first file that can grow. On Windows, one that a session holds cannot."""
        for path in self._weight_files:
            with suppress(PermissionError):
                return path.open("r+b")
        self._weight_files.append(self.folder / f"{next(self._numbers)}.spilled")
        return self._weight_files[-1].open("wb")


def fetched(held: Any) -> Any:
    return np.load(held) if isinstance(held, Path) else held


@contextmanager
def _needing_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write temporary files: {error.strerror or error}; "
            "set TMPDIR to a folder with more room"
        ) from None
