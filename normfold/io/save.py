"""Write a model so that, whenever the process dies, the path holds a whole one, old or new."""

import itertools
import os
import shutil
from pathlib import Path
from typing import IO

from normfold.errors import InputError
from normfold.io import load, neighbours, protos, tensors, wire
from normfold.io.staging import Stage, locked, require_writable, staging
from normfold.io.stored_model import Origin, StoredModel, embed

_PROTOBUF_LIMIT = 2**31 - 2**20  # A message ends at 2 GiB, and the weights' headers need some room.
_PAGE = 4096  # Runtimes map weights that start on a page.


def require_usable_output(path: Path, origin: Origin) -> None:
    """Refuse a path that cannot take a model, or that holds the weights of one."""
    require_writable(path)
    require_not_source(path, origin, may_replace_model=True)
    if load.text_format(path):
        raise InputError(f"cannot write {path}: normfold writes binary ONNX; end the name in .onnx")
    may_be_data = path.exists() and neighbours.model_at(path) is None
    if may_be_data and (reader := neighbours.other_reader(path, path)):
        raise InputError(
            f"cannot write {path}: it has the weights of {reader}; choose another name"
        )


def require_not_source(path: Path, origin: Origin, *, may_replace_model: bool = False) -> None:
    """Refuse a path that is one of the files which a model is read from."""
    if path.resolve() in origin.stamps and not (may_replace_model and is_origin(path, origin)):
        raise InputError(f"cannot write {path}: the input is stored in it; choose another name")


def is_origin(path: Path, origin: Origin) -> bool:
    """Whether writing to the path replaces the input, rather than some other link to its file."""
    if origin.path is None or not path.exists():
        return False
    if path.is_symlink():
        return path.parent.resolve() / path.name == origin.path.parent.resolve() / origin.path.name
    return path.resolve() == next(iter(origin.stamps))


def require_unchanged(origin: Origin) -> None:
    for file, stamp in origin.stamps.items():
        if not file.exists() or tensors.stamp(file) != stamp:
            raise InputError(f"{file} has changed since it was read; optimize the model again")


def save(stored: StoredModel, path: Path, *, external_data: bool = False) -> list[Path]:
    """Write the model, and return its file followed by its data file, if it has one."""
    require_usable_output(path, stored.origin)
    require_unchanged(stored.origin)
    external_data |= stored.origin.external_data or stored.size() > _PROTOBUF_LIMIT
    with staging(path, stored.origin.stamps) as stage:
        is_only_copy = _is_only_copy(path, stored.origin)
        signature = b"" if is_only_copy else wire.signature(stored.proto.ir_version)
        if external_data and stored.weights:
            return [path, _save_with_data_file(stored, path, stage, signature)]
        with stage.writing(neighbours.data_files(path)) as (file, written):
            _write_inline(stored, file)
            file.write(signature)
        written.replace(path)
        return [path]


def is_derived(path: Path) -> bool:
    """Whether the file is a result that left its source in another file, and can be made again."""
    if (model := neighbours.model_at(path)) is None:
        return False
    with path.open("rb") as file:
        return wire.is_signed(file, model.ir_version)


def _is_only_copy(path: Path, origin: Origin) -> bool:
    """A model from memory may be in no other file, or may have been read from this very one."""
    return origin.path is None or (is_origin(path, origin) and not is_derived(path))


def _write_inline(stored: StoredModel, file: IO[bytes]) -> None:
    proto = protos.copied(stored.proto)
    streamed = {}
    for index, tensor in enumerate(protos.all_tensors(proto) if stored.weights else ()):
        if protos.is_external(tensor) and index < len(proto.graph.initializer):
            streamed[index] = stored.tensor(tensor)
            protos.clear_data(tensor)
        elif protos.is_external(tensor):
            embed(tensor, stored.tensor(tensor))
    wire.write_with_weights(file, proto, streamed)


def _save_with_data_file(stored: StoredModel, path: Path, stage: Stage, signature: bytes) -> Path:
    proto, old_data = protos.copied(stored.proto), neighbours.data_files(path)
    places = []
    with stage.writing(old_data) as (file, new_data):
        for tensor in filter(protos.is_external, protos.all_tensors(proto)):
            weight = stored.tensor(tensor)
            file.write(bytes(-file.tell() % (_PAGE if weight.nbytes >= 2**20 else 64)))
            places.append((tensor, file.tell(), weight.nbytes))
            weight.tofile(file)  # type: ignore[attr-defined]

    def model_reading(data_file: Path) -> Path:
        for tensor, offset, length in places:
            protos.point_at(tensor, data_file.name, offset, length)
        with stage.writing() as (file, written):
            file.write(proto.SerializeToString() + signature)
        return written

    with locked(path.parent):
        data = _data_path(path, stored.origin)
        renames = [(new_data, data), (model_reading(data), path)]
        if os.path.lexists(data):
            # Two files cannot be swapped at once, so for a moment the model reads a spare copy.
            # (A hard link would be cheaper, but onnx refuses to load one.)
            with stage.writing([new_data]) as (file, spare), new_data.open("rb") as original:
                shutil.copyfileobj(original, file)
            renames.insert(0, (model_reading(spare), path))
        try:
            for source, destination in renames:
                source.replace(destination)
        finally:
            in_use = neighbours.data_files(path)
            stage.litter = {item for item in stage.litter if neighbours.real(item) not in in_use}
            if neighbours.real(data) not in in_use:
                data.unlink(missing_ok=True)
    return data


def _data_path(path: Path, origin: Origin) -> Path:
    """A name that is free, or that holds the data of nothing but the model being replaced."""
    replaceable = neighbours.data_files(path)
    if not is_origin(path, origin):
        replaceable -= origin.stamps.keys()
    stem = path.name.encode(errors="replace").decode().replace("?", "_")  # It is stored as text.
    suffixes = itertools.chain([".data"], (f".{number}.data" for number in itertools.count(1)))
    return next(
        data
        for data in (path.with_name(stem + suffix) for suffix in suffixes)
        if not os.path.lexists(data)
        or (neighbours.real(data) in replaceable and not neighbours.other_reader(data, path))
    )
