"""Skip and stream the weights inside an .onnx file, which protobuf can only copy whole."""

import os
from collections.abc import Iterator
from typing import IO, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from normfold.io.tensors import LARGE_BYTES, Tensor

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5  # Protobuf's wire types.


class Field(NamedTuple):
    """A length-delimited field: where its key starts, where its content starts, where it ends."""

    start: int
    content: int
    end: int


def read_without_weights(file: IO[bytes], size: int) -> tuple[onnx.ModelProto, dict[int, Field]]:
    """The model less its large raw initializers, and where each of those lies, by index."""
    graphs, rest = _split(file, Field(0, 0, size), _GRAPH)
    model = onnx.ModelProto.FromString(rest)
    weights = {}
    for graph in graphs:
        initializers, rest = _split(file, graph, _INITIALIZER)
        model.graph.MergeFromString(rest)
        for initializer in initializers:
            raw, rest = _split(file, initializer, _RAW_DATA)
            tensor = model.graph.initializer.add()
            tensor.MergeFromString(rest)
            if raw and raw[-1].end - raw[-1].content >= LARGE_BYTES:
                weights[len(model.graph.initializer) - 1] = raw[-1]
            elif raw:
                tensor.raw_data = _read(file, raw[-1].content, raw[-1].end)
    return model, weights


def write_with_weights(file: IO[bytes], model: onnx.ModelProto, weights: dict[int, Tensor]) -> None:
    """Write `model`, which is used up, with `weights` as the raw data of those initializers."""
    heads = []
    for index, tensor in enumerate(model.graph.initializer):
        streamed = weights[index].nbytes if index in weights else 0
        head = tensor.SerializeToString() + (_key(_RAW_DATA, streamed) if streamed else b"")
        heads.append(_key(_INITIALIZER, len(head) + streamed) + head)
    model.graph.ClearField("initializer")
    graph = model.graph.SerializeToString()
    model.ClearField("graph")
    # In protobuf's own order, as OpenVINO knows an ONNX file by its first fields.
    first = onnx.ModelProto()
    for field, value in model.ListFields():
        if field.number < _GRAPH:
            setattr(first, field.name, value)
            model.ClearField(field.name)
    size = len(graph) + sum(map(len, heads)) + sum(weight.nbytes for weight in weights.values())
    file.write(first.SerializeToString() + _key(_GRAPH, size) + graph)
    for index, head in enumerate(heads):
        file.write(head)
        if index in weights:
            weights[index].tofile(file)  # type: ignore[attr-defined]
    file.write(model.SerializeToString())


def seal(ir_version: int, checksum: int) -> bytes:
    """The last bytes of a result whose source is in another file, so that it can be made again.

    They set the IR version to a number that holds the checksum, and back. Protobuf keeps a field's
    last value, so no reader sees a change, and a file that another tool has saved again no longer
    has them.
    """
    number = int.from_bytes(b"norm" + checksum.to_bytes(4))
    versions = (onnx.ModelProto(ir_version=version) for version in (number, ir_version))
    return b"".join(model.SerializeToString() for model in versions)


def tail(file: IO[bytes], length: int) -> bytes:
    size = file.seek(0, os.SEEK_END)
    return _read(file, max(0, size - length), size)


def _split(file: IO[bytes], message: Field, number: int) -> tuple[list[Field], bytes]:
    """The fields of a message that have this number, and the bytes of all the others."""
    found = list(_fields(file, message, number))
    starts = [message.content, *(field.end for field in found)]
    ends = [*(field.start for field in found), message.end]
    return found, b"".join(_read(file, a, b) for a, b in zip(starts, ends) if a < b)


def _fields(file: IO[bytes], message: Field, number: int) -> Iterator[Field]:
    position = file.seek(message.content)
    while position < message.end:
        start = position
        found, wire_type = divmod(_read_varint(file), 8)
        if found == 0 or wire_type not in (_VARINT, _FIXED64, _BYTES, _FIXED32):
            raise DecodeError("not a protobuf field")
        length = {_FIXED64: 8, _FIXED32: 4}.get(wire_type) or _read_varint(file)
        content = file.tell()
        position = content if wire_type == _VARINT else content + length
        if position > message.end:
            raise DecodeError("a field runs past the end")
        if (found, wire_type) == (number, _BYTES):
            yield Field(start, content, position)
        file.seek(position)


def _read(file: IO[bytes], start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _read_varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("a number runs past the end")


def _key(number: int, length: int) -> bytes:
    encoded = bytearray([number << 3 | _BYTES])
    while length >= 0x80:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])
