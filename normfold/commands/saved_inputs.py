"""`check --save-inputs`: the inputs that show a mismatch, as .npz files."""

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from normfold.commands.destinations import Destinations
from normfold.io import access, seals, staging
from normfold.io.tensors import Array
from normfold.verify.outcome import Outcome


def claim(path: Path, destinations: Destinations) -> None:
    for file in _files(path):
        destinations.claim(file, _is_own)


def write(failure: Outcome, path: Path, sources: list[Path]) -> Iterator[str]:
    """The files are as private as the `sources` of the inputs. Yields a note on each."""
    both = failure.feeds or {}, failure.layer_feeds or {}
    for feeds, file, what in zip(both, _files(path), ("model's", "faulty layer's")):
        if arrays := {k: v for k, v in feeds.items() if isinstance(v, np.ndarray)}:
            guards = access.with_their_folders(sources, file)
            staging.write_atomically(file, _archive(arrays), sources=guards)
            yield f"The {what} inputs are saved in {file}."


def _files(path: Path) -> tuple[Path, Path]:
    return path, path.parent / f"{path.stem}.layer{path.suffix}"


def _is_own(path: Path) -> bool:
    return seals.is_intact(path.read_bytes(), seals.as_comment)


def _archive(arrays: dict[str, Array]) -> bytes:
    """The seal is the archive's comment."""
    content, room = io.BytesIO(), seals.as_comment(0)
    with zipfile.ZipFile(content, "w") as archive:  # np.savez reserves some names.
        archive.comment = room
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype.kind == "O" else array)
    return seals.sealed(content.getvalue().removesuffix(room), seals.as_comment)
