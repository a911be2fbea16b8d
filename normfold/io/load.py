"""Turn whatever the caller calls a model into a stored model, or say why it is none."""

import os
import warnings
from pathlib import Path
from typing import IO, Protocol, TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from normfold.errors import InputError
from normfold.io import protos, tensors, wire
from normfold.io.stored_model import Origin, StoredModel, embed
from normfold.io.validate import data_bytes, validate


class Program(Protocol):
    """A `torch.onnx.ONNXProgram`, without importing torch."""

    model: ir.Model


ModelLike: TypeAlias = str | os.PathLike[str] | onnx.ModelProto | ir.Model | Program

_EXPORT = "export the model with torch.onnx.export, and pass the .onnx file"
# The offset and the bytes by which each is known, and what to say of it.
_OTHER_FORMATS = (
    (0, b"version https://git-lfs", "a git-LFS pointer; fetch the model with `git lfs pull`"),
    (0, b"PK\x03\x04", f"a zip archive, such as a PyTorch checkpoint; unpack it, or {_EXPORT}"),
    (0, b"\x80\x02", f"a pickle, such as a PyTorch checkpoint; {_EXPORT}"),
    (0, b"\x80\x04", f"a pickle, such as a PyTorch checkpoint; {_EXPORT}"),
    (8, b'{"', f"a safetensors file, which has weights but no graph; {_EXPORT}"),
    (4, b"ORTM", "in onnxruntime's .ort format; pass the .onnx file it was made from"),
)


def load(model: ModelLike) -> StoredModel:
    if isinstance(model, str | os.PathLike):
        return _load_file(Path(model))
    if isinstance(model, onnx.ModelProto):
        return _load_proto(model)
    graph_model = getattr(model, "model", model)
    if not isinstance(graph_model, ir.Model):
        raise InputError(
            f"a {type(model).__name__} is not a model; pass a path, an onnx.ModelProto, "
            "an onnx_ir.Model or a torch.onnx.ONNXProgram"
        )
    snapshot = StoredModel.from_ir(graph_model, Origin())
    validate(snapshot.proto, "the model")
    files = _DataFiles(snapshot.origin)
    for key, weight in snapshot.weights.items():
        if isinstance(weight, ir.ExternalTensor):
            proto = ir.serde.serialize_tensor(weight)
            snapshot.weights[key] = files.tensor(proto, Path(weight.base_dir))
    return snapshot


def _load_proto(given: onnx.ModelProto) -> StoredModel:
    validate(given, "the model")
    if any(map(protos.is_external, protos.all_tensors(given))):
        raise InputError(
            "this ModelProto's weights are in external files, and it does not say in which "
            "folder; pass the model's path instead"
        )
    snapshot = StoredModel(protos.copied(given))
    _refer_to_large_tensors(snapshot)
    return snapshot


def _refer_to_large_tensors(snapshot: StoredModel) -> None:
    held = (proto for proto in snapshot.proto.graph.initializer if not protos.is_external(proto))
    large = [proto for proto in held if data_bytes(proto) >= tensors.LARGE_BYTES]
    for proto in large:
        stored = snapshot.tensor(proto)
        snapshot.refer(proto, ir.Tensor(stored.numpy(), stored.dtype))
    if large:
        snapshot.proto = protos.copied(
            snapshot.proto
        )  # Protobuf frees nothing until it is dropped.


def _load_file(path: Path) -> StoredModel:
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}; give the path of an .onnx file")
    real = path.resolve()
    origin = Origin(path, {real: tensors.stamp(real)})
    proto, inline = parse(path)
    validate(proto, str(path), {index: at.end - at.content for index, at in inline.items()})
    snapshot, files = StoredModel(proto, {}, origin), _DataFiles(origin)
    for tensor in filter(protos.is_external, protos.all_tensors(proto)):
        stored = files.tensor(tensor, path.parent)
        if stored.nbytes < tensors.LARGE_BYTES:  # Shape inference reads only inline tensors.
            embed(tensor, stored)
        else:
            snapshot.refer(tensor, stored)
    for index, at in inline.items():
        tensor = proto.graph.initializer[index]
        snapshot.refer(tensor, _stored(tensor, real, at.content))
    _refer_to_large_tensors(snapshot)  # Those that a text format or a typed field held.
    return snapshot


def text_format(path: Path) -> str | None:
    """onnx's name for the text format that the file's suffix stands for, if there is one."""
    name = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
    return None if name == "protobuf" else name


def parse(path: Path) -> tuple[onnx.ModelProto, dict[int, wire.Field]]:
    """The model less its large raw initializers, and where in the file each of those lies."""
    try:
        with path.open("rb") as file:
            return _parse(file, path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check its permissions") from None


def _parse_text(path: Path, name: str) -> onnx.ModelProto:
    try:
        with warnings.catch_warnings(action="ignore"):  # onnx calls its own syntax experimental.
            serializer = onnx.serialization.registry.get(name)
            return serializer.deserialize_proto(path.read_text("utf-8-sig"), onnx.ModelProto())
    except Exception as error:  # Each format's parser raises classes of its own.
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{path} is no ONNX model in UTF-8 {name} format: {cause}") from None


def _parse(file: IO[bytes], path: Path) -> tuple[onnx.ModelProto, dict[int, wire.Field]]:
    head = file.read(32)
    if not head:
        raise InputError(f"{path} is empty; export or download it again")
    try:
        proto, inline = wire.read_without_weights(file, file.seek(0, os.SEEK_END))
        if proto.HasField("graph"):
            return proto, inline
    except DecodeError:
        pass
    if name := text_format(path):
        return _parse_text(path, name), {}
    for offset, magic, what in _OTHER_FORMATS:
        if head.startswith(magic, offset):
            raise InputError(f"{path} is not an ONNX model: it is {what}")
    raise InputError(
        f"{path} is truncated, damaged or not an ONNX model; export or download it again"
    )


def _stored(proto: onnx.TensorProto, file: Path, offset: int) -> ir.ExternalTensor:
    # No base directory: onnx-ir's own containment check refuses linked caches, so we do ours.
    dtype, shape = ir.DataType(proto.data_type), ir.Shape(proto.dims)
    return ir.ExternalTensor(file, offset, data_bytes(proto), dtype, shape=shape, name=proto.name)


class _DataFiles:
    """Finds external data, inside the model's own place only."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._found: dict[tuple[Path, str], Path] = {}

    def tensor(self, proto: onnx.TensorProto, folder: Path) -> ir.ExternalTensor:
        entries = protos.external_entries(proto)
        location, offset = entries.get("location", ""), entries.get("offset", "0")
        needed = data_bytes(proto)
        if not offset.isdecimal() or entries.get("length", str(needed)) != str(needed):
            raise InputError(
                f"the external-data offset or length of {proto.name!r} is damaged; "
                "export the model again"
            )
        if (folder, location) not in self._found:
            self._found[folder, location] = self._find(folder, location)
        file = self._found[folder, location]
        _, size, _ = self._origin.stamps[file]
        if int(offset) + needed > size:
            raise InputError(
                f"the data file {folder / location} is too short: it has {size} bytes and "
                f"{proto.name!r} ends at {int(offset) + needed}; copy or download it again"
            )
        return _stored(proto, file, int(offset))

    def _find(self, folder: Path, location: str) -> Path:
        # In a linked cache, the model and its data both point into one folder of blobs.
        homes = [folder.resolve()]
        if self._origin.path is not None and self._origin.path.is_symlink():
            homes.append(self._origin.path.resolve().parent)
        relative = Path(location)
        plain = "\0" not in location and not relative.anchor and ".." not in relative.parts
        file = Path(os.path.realpath(folder / relative)) if plain else None
        if file is None or not any(file.is_relative_to(home) for home in homes):
            raise InputError(
                f"the model wants weights from {location!r}, which is outside its folder; "
                "normfold reads only data files that lie beside or below the model"
            )
        if not (os.access(file, os.R_OK) and file.is_file()):
            raise InputError(
                f"the data file {folder / relative} is missing or unreadable; "
                "it must be copied along with the model"
            )
        self._origin.stamps[file] = tensors.stamp(file)
        self._origin.external_data = True
        return file
