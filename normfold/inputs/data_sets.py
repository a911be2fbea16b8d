"""ONNX's own layout for test data: folders test_data_set_N, with input_N.pb and output_N.pb."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from normfold.errors import InputError
from normfold.io import protos
from normfold.options import Feeds

PREFIX = "test_data_set_"


def in_counting_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), path.name)


def sets_in(folder: Path) -> list[Path]:
    """The folder's data sets; itself, if it is one."""
    if any(folder.glob("input_*.pb")):
        return [folder]
    filled = (path for path in folder.glob(f"{PREFIX}*") if any(path.glob("*.pb")))
    return sorted(filled, key=in_counting_order)


def read(
    folder: Path, side: str, infos: Sequence[onnx.ValueInfoProto], *, keep_names: bool = False
) -> Feeds:
    """The inputs or the outputs of one set, by their own names if the model has those."""
    paths = sorted(folder.glob(f"{side}_*.pb"), key=in_counting_order)
    kinds = [*(info.type for info in infos), *[onnx.TypeProto()] * len(paths)]
    stored = [_read_value(path, kind) for path, kind in zip(paths, kinds)]
    known = [info.name for info in infos]
    own = [name for name, _ in stored]
    is_named = (
        len(set(own)) == len(own)
        and "" not in own
        and (keep_names or not set(own).isdisjoint(known))
    )
    names = own if is_named else [*known, *(path.stem for path in paths[len(known) :])]
    return {name: value for name, (_, value) in zip(names, stored)}


def _read_value(path: Path, kind: onnx.TypeProto) -> tuple[str, Any]:
    try:
        if kind.HasField("sequence_type"):
            sequence = onnx.SequenceProto.FromString(path.read_bytes())
            return sequence.name, numpy_helper.to_list(sequence)
        if kind.HasField("optional_type"):
            optional = onnx.OptionalProto.FromString(path.read_bytes())
            return optional.name, numpy_helper.to_optional(optional)
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        if protos.is_external(tensor):
            raise ValueError("its data is in another file")
        return tensor.name, numpy_helper.to_array(tensor)
    except (OSError, DecodeError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"cannot read {path} as a tensor: {error}; save it again") from None


def encoded(info: onnx.ValueInfoProto, value: Any) -> bytes:
    """The content of one file."""
    if info.type.HasField("sequence_type"):
        return bytes(numpy_helper.from_list(value, info.name).SerializeToString())
    if info.type.HasField("optional_type"):
        return bytes(numpy_helper.from_optional(value, info.name).SerializeToString())
    if info.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16:  # It is run as float32.
        value = value.astype("bfloat16")
    return bytes(numpy_helper.from_array(value, info.name).SerializeToString())
