"""Fit arrays, as people save them, to a model's inputs. Nothing is guessed that is ambiguous."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import onnx

from normfold.errors import InputError
from normfold.inputs.declared import declared_shape, fits, required_inputs
from normfold.io import tensors
from normfold.io.tensors import Array


class Shaped(Protocol):
    """An array, or one that has not been read yet."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> "np.dtype[Any]": ...


def assign(arrays: Mapping[str, Shaped], model: onnx.ModelProto, label: str) -> dict[str, str]:
    """The input that each array is for: its namesake, or else the only one that it could be."""
    declared = {info.name for info in model.graph.input}
    found = {name: name for name in arrays if name in declared}
    needed = [info for info in required_inputs(model) if not info.type.HasField("optional_type")]
    missing = [info for info in needed if info.name not in found]
    spare = [name for name in arrays if name not in found]
    choices = {i.name: [n for n in spare if _could_be(arrays[n], i.type)] for i in missing}
    if len(missing) == len(spare) == 1 and not found:  # A misfit is then explained in its turn.
        choices = {missing[0].name: spare}
    for name, own in choices.items():
        is_contested = any(own == others for other, others in choices.items() if other != name)
        # Beside arrays that are named as inputs, one of another name is something else: a label.
        is_nameless = len(own) == 1 and (len(needed) == 1 or own[0].startswith("arr_"))
        if is_contested or not is_nameless:
            held = ", ".join(f"'{array}'" for array in arrays) or "nothing"
            wanted = ", ".join(f"'{info.name}'" for info in needed)
            raise InputError(
                f"{label} lacks the input '{name}', and has {held}; name the arrays {wanted}"
            )
        found[own[0]] = name
    return found


def _could_be(array: Shaped, kind: onnx.TypeProto) -> bool:
    shape, dtype = declared_shape(kind), _dtype(kind)
    is_like = (array.dtype.kind in "iub") == (dtype.kind in "iub")
    if shape is None or not kind.HasField("tensor_type"):
        return is_like
    has_rows = len(array.shape) == len(shape) and fits(array.shape[1:], shape[1:])
    return is_like and (has_rows or fits((1, *array.shape), shape))


def _dtype(kind: onnx.TypeProto) -> "np.dtype[Any]":
    return onnx.helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type or 1)


def as_value(given: Any) -> Any:
    """An array for a torch tensor; anything else as it is."""
    return np.asarray(given.detach().cpu()) if hasattr(given, "detach") else given


def fitted(value: Any, kind: onnx.TypeProto, label: str) -> Any:
    """With the input's type, and with a batch axis if only that is missing."""
    if not kind.HasField("tensor_type"):
        return value
    array, shape = _converted(np.asarray(value), _dtype(kind), label), declared_shape(kind)
    if shape is None or fits(array.shape, shape):
        return array
    if fits((1, *array.shape), shape):
        return array[None]
    only_rows = array.ndim == len(shape) and fits(array.shape[1:], shape[1:])
    advice = f", so give a multiple of {shape[0]} rows" if only_rows else ""
    raise InputError(f"{label} has the shape {list(array.shape)}; the model takes {shape}{advice}")


def _converted(array: Array, dtype: "np.dtype[Any]", label: str) -> Array:
    if dtype.name == "bfloat16" and array.dtype.str == "|V2":  # What np.save makes of it.
        return array.view(dtype)
    if array.dtype == dtype or (dtype.kind, array.dtype.kind) == ("O", "U"):
        return array.astype(dtype, copy=False)
    is_number = array.dtype.kind in "iub" or tensors.is_float(array)
    if is_number and dtype.kind != "O":
        with np.errstate(all="ignore"):
            result = array.astype(dtype)
        if not tensors.is_float(result):
            is_kept = np.array_equal(result, array)
        elif tensors.is_float(array):
            is_kept = np.array_equal(np.isinf(result), np.isinf(array))
        else:  # A mask is plain. Pixels are not: the model may want them scaled.
            is_kept = bool(np.isin(array, (0, 1)).all())
        if is_kept:
            return result
    raise InputError(
        f"{label} is {array.dtype}, and the model takes {dtype}; convert it with .astype()"
    )
