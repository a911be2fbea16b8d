"""Write a model so that, whenever the process dies, the path holds a whole one, old or new."""

import itertools
import os
import shutil
from pathlib import Path
from typing import IO

from normfold.errors import InputError
from normfold.io import litter, load, neighbours, protos, seals, tensors, wire
from normfold.io.neighbours import Folder
from normfold.io.staging import Stage, require_writable, staging
from normfold.io.stored_model import Origin, StoredModel, embed

_PROTOBUF_LIMIT = 2**31 - 2**20  # A message ends at 2 GiB, and the weights' headers need some room.
_PAGE = 4096  # Runtimes map weights that start on a page.
_NO_CHECKSUM = int.from_bytes(b"fold")  # What the seals of release 0.2.0 have in its place.


def require_usable_output(path: Path, origin: Origin, folder: Folder) -> None:
    """Refuse a path that cannot take a model, or that holds the weights of one."""
    require_writable(path)
    if path.resolve() in origin.stamps and not is_origin(path, origin):
        raise InputError(f"cannot write {path}: the input is stored in it; choose another name")
    if load.text_format(path):
        raise InputError(f"cannot write {path}: normfold writes binary ONNX; end the name in .onnx")
    may_be_data = path.exists() and neighbours.model_at(path) is None
    if may_be_data and (reader := folder.other_reader(path, path)):
        raise InputError(
            f"cannot write {path}: it has the weights of {reader}; choose another name"
        )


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


def save(
    stored: StoredModel, path: Path, folder: Folder, *, external_data: bool = False
) -> list[Path]:
    """Write the model, and return its file followed by its data file, if it has one."""
    require_usable_output(path, stored.origin, folder)
    require_unchanged(stored.origin)
    external_data |= stored.origin.external_data or stored.size() > _PROTOBUF_LIMIT

    def is_read(file: Path) -> bool:
        return neighbours.real(file) in neighbours.data_files(path)

    with staging(path, stored.origin.stamps, is_needed=is_read) as stage:
        writer = _Writer(stored, path, folder, stage)
        if external_data and stored.weights:
            return [path, writer.with_data_file()]
        writer.inline()
        return [path]


def is_derived(path: Path) -> bool:
    """Whether the file is an unchanged result that left its source in another file."""
    if (model := neighbours.model_at(path)) is None:
        return False
    unsummed = wire.seal(model.ir_version, _NO_CHECKSUM)
    with path.open("rb") as file:
        found = wire.tail(file, len(unsummed))
    if found == unsummed:
        return True
    of_data = seals.checksum(filter(Path.is_file, neighbours.data_files(path)))
    checksum = seals.checksum([path], of_data, but_last=len(found))
    return found == wire.seal(model.ir_version, checksum)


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


class _Writer:
    """Puts one model at a path, and leaves no data file of an earlier result behind."""

    def __init__(self, stored: StoredModel, path: Path, folder: Folder, stage: Stage) -> None:
        self._stored, self._path, self._folder, self._stage = stored, path, folder, stage
        self._is_sealed = not _is_only_copy(path, stored.origin)

    def inline(self) -> None:
        with self._stage.writing(neighbours.data_files(self._path)) as (file, written):
            _write_inline(self._stored, file)
            self._seal(file, written)
        if outdated := self._outdated_data(None):
            self._stage.litter.add((data, data) for data in outdated)
        written.replace(self._path)

    def with_data_file(self) -> Path:
        stored, stage, path = self._stored, self._stage, self._path
        proto, places = protos.copied(stored.proto), []
        with stage.writing(neighbours.data_files(path)) as (file, new_data):
            for tensor in filter(protos.is_external, protos.all_tensors(proto)):
                weight = stored.tensor(tensor)
                file.write(bytes(-file.tell() % (_PAGE if weight.nbytes >= 2**20 else 64)))
                places.append((tensor, file.tell(), weight.nbytes))
                weight.tofile(file)  # type: ignore[attr-defined]
        of_data = seals.checksum([new_data]) if self._is_sealed else 0

        def model_reading(data_file: Path) -> Path:
            for tensor, offset, length in places:
                protos.point_at(tensor, data_file.name, offset, length)
            with stage.writing() as (file, written):
                file.write(proto.SerializeToString())
                self._seal(file, written, of_data)
            return written

        with litter.locked(path.parent / litter.FOLDER_LOCK):
            data = self._data_path()
            renames = [(new_data, data), (model_reading(data), path)]
            outdated = self._outdated_data(data)
            if os.path.lexists(data):
                # Two files cannot be swapped at once, so for a moment the model reads a spare copy.
                # (A hard link would be cheaper, but onnx refuses to load one.)
                with stage.writing([new_data]) as (file, spare), new_data.open("rb") as original:
                    shutil.copyfileobj(original, file)
                renames.insert(0, (model_reading(spare), path))
                outdated.append(data)
            stage.litter.add([(data, new_data), *((old, old) for old in outdated)])
            for source, destination in renames:
                source.replace(destination)
        return data

    def _seal(self, file: IO[bytes], written: Path, of_data: int = 0) -> None:
        if self._is_sealed:
            file.flush()
            checksum = seals.checksum([written], of_data)
            file.write(wire.seal(self._stored.proto.ir_version, checksum))

    def _data_path(self) -> Path:
        """A name that is free, or that holds the data of nothing but the model being replaced."""
        path, unshared = self._path, self._unshared_data()
        stem = path.name.encode(errors="replace").decode().replace("?", "_")  # Stored as text.
        suffixes = itertools.chain([".data"], (f".{n}.data" for n in itertools.count(1)))
        return next(
            data
            for data in (path.with_name(stem + suffix) for suffix in suffixes)
            if not os.path.lexists(data) or neighbours.real(data) in unshared
        )

    def _unshared_data(self) -> list[Path]:
        """The data files of the model being replaced that no other model reads."""
        path, origin = self._path, self._stored.origin
        own = neighbours.data_files(path)
        if not is_origin(path, origin):
            own -= origin.stamps.keys()
        return [data for data in own if not self._folder.other_reader(data, path)]

    def _outdated_data(self, new: Path | None) -> list[Path]:
        """Those of them that normfold wrote, and that the `new` one does not replace."""
        here = neighbours.real(self._path.parent)
        others = [
            data
            for data in self._unshared_data()
            if data.parent == here and data.is_file() and (new is None or data.name != new.name)
        ]
        if all(map(litter.is_temporary, others)) or is_derived(self._path):
            return others
        return []
