"""Weights that stay on disk until they are needed, and are then read piece by piece."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeAlias

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Tensor: TypeAlias = ir.TensorProtocol

HALF_TYPES = frozenset({ir.DataType.FLOAT16, ir.DataType.BFLOAT16})
FLOAT_TYPES = HALF_TYPES | {ir.DataType.FLOAT, ir.DataType.DOUBLE}
LARGEST_HALF = 65504.0  # In float16.
SMALLEST_HALF = 2.0**-14  # Below this, float16 loses a bit with each halving.
MASKED = 9e3  # Masks are filled with -1e4 and beyond.
LARGE_BYTES = 4096  # From here on a tensor is passed around by reference.
_PIECE_ELEMENTS = 1 << 16  # Half a megabyte in float64, which a processor's cache holds.


def limits(dtype: ir.DataType) -> "np.finfo[Any]":
    return ml_dtypes.finfo(dtype.numpy())  # type: ignore[no-untyped-call]


def holds(wide: ir.DataType | None, narrow: ir.DataType | None) -> bool:
    """Whether one float type holds every value of another."""
    if wide not in FLOAT_TYPES or narrow not in FLOAT_TYPES:
        return False
    return wide == narrow or wide.itemsize > narrow.itemsize


def dims(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape.numpy())


def read(tensor: Tensor) -> Array:
    """The tensor's values, with no file left open or mapped."""
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    if tensor.dtype.bitwidth < 8:
        unpacked = np.array(tensor.numpy())
        tensor.release()
        return unpacked
    flat = np.fromfile(tensor.path, tensor.dtype.numpy(), tensor.size, offset=tensor.offset or 0)
    return flat.reshape(dims(tensor))


def pieces(tensor: Tensor) -> Iterator[tuple[slice, Array]]:
    """Runs of rows along the first axis, small enough to stay in the processor's cache."""
    rows, *rest = dims(tensor)
    row_size = math.prod(rest)
    step = max(1, _PIECE_ELEMENTS // max(1, row_size))
    spans = (slice(start, min(start + step, rows)) for start in range(0, rows, step))
    if isinstance(tensor, ir.ExternalTensor):
        with Path(tensor.path).open("rb") as file:
            file.seek(tensor.offset or 0)
            for span in spans:
                count = (span.stop - span.start) * row_size
                yield span, np.fromfile(file, tensor.dtype.numpy(), count).reshape(-1, *rest)
    else:
        whole = tensor.numpy()
        yield from ((span, whole[span]) for span in spans)


def rows_of(factor: Array, span: slice) -> Array:
    """The part of a broadcastable array that belongs to some rows."""
    return factor if len(factor) == 1 else factor[span]


class ScaledTensor(ir.LazyTensor):
    """A weight times broadcastable float64 factors, rounded once, when it is read."""

    def __init__(
        self, base: Tensor, factors: Sequence[Array], dtype: ir.DataType | None = None
    ) -> None:
        super().__init__(self._whole, dtype or base.dtype, ir.Shape(dims(base)))
        self.base: Tensor = base.base if isinstance(base, ScaledTensor) else base
        earlier = base.factors if isinstance(base, ScaledTensor) else ()
        self.factors: tuple[Array, ...] = (*earlier, *factors)

    def exact_pieces(self) -> Iterator[tuple[slice, Array]]:
        for span, piece in pieces(self.base):
            exact = piece.astype(np.float64)
            for factor in self.factors:
                exact *= rows_of(factor, span)
            yield span, exact

    def tofile(self, file: IO[bytes]) -> None:
        for _, exact in self.exact_pieces():
            file.write(exact.astype(self.dtype.numpy(), order="C").view(np.uint8).data)

    def _whole(self) -> Tensor:
        whole = np.empty(dims(self), self.dtype.numpy())
        for span, exact in self.exact_pieces():
            whole[span] = exact
        return ir.Tensor(whole)


def exact_pieces(tensor: Tensor) -> Iterator[tuple[slice, Array]]:
    """`pieces` in float64, before any pending rounding."""
    scaled = tensor if isinstance(tensor, ScaledTensor) else ScaledTensor(tensor, ())
    return scaled.exact_pieces()


def stamp(path: str | Path) -> tuple[int, int, int]:
    """Changes whenever the file is replaced or rewritten."""
    status = os.stat(path)  # noqa: PTH116
    return status.st_ino, status.st_size, status.st_mtime_ns


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and (
        value.dtype.kind == "f" or value.dtype.name == "bfloat16"
    )


def looks_exact(array: Array) -> bool:
    """Whether these look like a mask, counts or zoom factors, which rounding never touched."""
    return not np.fmod(np.nan_to_num(array.astype(np.float64)), 0.125).any()


def arrays_in(value: Any) -> Iterator[Array]:
    if isinstance(value, list):
        for item in value:
            yield from arrays_in(item)
    elif value is not None:
        yield np.asarray(list(value.values()) if isinstance(value, dict) else value)


def has_nan(value: Any) -> bool:
    """Whether a result is no use as a reference: some of it is NaN, or all of it is infinite."""
    floats = (array for array in arrays_in(value) if array.dtype.kind == "f" and array.size)
    return any(np.isnan(array).any() or not np.isfinite(array).any() for array in floats)
