"""Write a model so that, whenever the process dies, the path holds a whole one, old or new."""

import itertools
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from google.protobuf.message import DecodeError

from normfold.errors import InputError
from normfold.graph import protos, tensors, wire
from normfold.graph.snapshot import Origin, Snapshot, embed

_PROTOBUF_LIMIT = 2**31 - 2**20
_PAGE = 4096  # Runtimes map weights that start on a page.


def require_writable(path: Path) -> None:
    """Fail now, rather than after the work is done."""
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is a folder or a device; name a file")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist; create it")
    with _staging(path) as stage:
        stage.new_file().touch(exist_ok=False)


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


def save(snapshot: Snapshot, path: Path, *, external_data: bool = False) -> list[Path]:
    """Write the model, and return its file followed by its data file, if it has one."""
    require_writable(path)
    require_not_source(path, snapshot.origin, may_replace_model=True)
    require_unchanged(snapshot.origin)
    external_data |= snapshot.origin.external_data or snapshot.size() > _PROTOBUF_LIMIT
    with _staging(path) as stage:
        if external_data and snapshot.weights:
            return [path, _save_with_data_file(snapshot, path, stage)]
        with stage.writing() as (file, written):
            _write_inline(snapshot, file)
        written.replace(path)
        return [path]


def write_atomically(path: Path, content: bytes) -> None:
    with _staging(path) as stage:
        with stage.writing() as (file, written):
            file.write(content)
        written.replace(path)


class _Stage:
    """Temporary files beside a destination. Those in `litter` go, however the work ends."""

    def __init__(self, destination: Path) -> None:
        self._destination = destination
        self.litter: set[Path] = set()

    def new_file(self) -> Path:
        path = self._destination.with_name(f".normfold-{secrets.token_hex(6)}.tmp")
        self.litter.add(path)
        return path

    @contextmanager
    def writing(self) -> Iterator[tuple[IO[bytes], Path]]:
        path = self.new_file()
        with path.open("xb") as file:
            if self._destination.exists():
                shutil.copymode(self._destination, path)
            yield file, path
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def _staging(destination: Path) -> Iterator[_Stage]:
    stage = _Stage(destination)
    try:
        yield stage
    except OSError as error:
        raise InputError(
            f"cannot write {destination}: {error.strerror}; choose another place or make room"
        ) from None
    finally:
        for path in stage.litter:
            with suppress(OSError):
                path.unlink()


def _write_inline(snapshot: Snapshot, file: IO[bytes]) -> None:
    proto = protos.copied(snapshot.proto)
    streamed = {}
    for index, tensor in enumerate(protos.all_tensors(proto) if snapshot.weights else ()):
        if protos.is_external(tensor) and index < len(proto.graph.initializer):
            streamed[index] = snapshot.tensor(tensor)
            protos.clear_data(tensor)
        elif protos.is_external(tensor):
            embed(tensor, snapshot.tensor(tensor))
    wire.write_with_weights(file, proto, streamed)


def _save_with_data_file(snapshot: Snapshot, path: Path, stage: _Stage) -> Path:
    proto = protos.copied(snapshot.proto)
    places = []
    with stage.writing() as (file, new_data):
        for tensor in filter(protos.is_external, protos.all_tensors(proto)):
            weight = snapshot.tensor(tensor)
            file.write(bytes(-file.tell() % (_PAGE if weight.nbytes >= 2**20 else 64)))
            places.append((tensor, file.tell(), weight.nbytes))
            weight.tofile(file)  # type: ignore[attr-defined]

    def model_reading(data_file: Path) -> Path:
        for tensor, offset, length in places:
            protos.point_at(tensor, data_file.name, offset, length)
        with stage.writing() as (file, written):
            file.write(proto.SerializeToString())
        return written

    data = _data_path(path, snapshot.origin)
    new_model = model_reading(data)
    renames = [(new_data, data), (new_model, path)]
    if os.path.lexists(data):
        # Two files cannot be swapped at once, so for a moment the model reads a spare copy.
        # (A hard link would be cheaper, but onnx refuses to load one.)
        spare = stage.new_file()
        shutil.copyfile(new_data, spare)
        renames.insert(0, (model_reading(spare), path))
    try:
        for source, destination in renames:
            source.replace(destination)
    finally:
        in_use = {path.with_name(name) for name in _data_names(path)}
        stage.litter = (stage.litter | {data}) - in_use
    return data


def _data_path(path: Path, origin: Origin) -> Path:
    """A name that is free, or that holds the data of nothing but the model being replaced."""
    in_place, replaced = is_origin(path, origin), _data_names(path)
    stem = path.name.encode(errors="replace").decode().replace("?", "_")  # It is stored as text.
    suffixes = itertools.chain([".data"], (f".{number}.data" for number in itertools.count(1)))
    return next(
        data
        for data in (path.with_name(stem + suffix) for suffix in suffixes)
        if not os.path.lexists(data)
        or (data.name in replaced and (in_place or data.resolve() not in origin.stamps))
    )


def _data_names(path: Path) -> set[str]:
    """The data files beside it that the model at `path` reads, if there is such a model."""
    try:
        with path.open("rb") as file:
            proto, _ = wire.read_without_weights(file, path.stat().st_size)
    except (OSError, DecodeError):
        return set()
    external = filter(protos.is_external, protos.all_tensors(proto))
    names = {str(protos.external_entries(tensor).get("location")) for tensor in external}
    return {name for name in names if name and Path(name).name == name}
