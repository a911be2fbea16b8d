"""Write a recording into a folder, where the user may keep data sets of their own."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import onnx

from normfold.commands.destinations import Destinations
from normfold.errors import InputError
from normfold.inputs import data_sets, episode_files, manifest
from normfold.inputs.episodes import Episode
from normfold.inputs.recording import Recording
from normfold.io import access, staging
from normfold.options import Feeds


class RecordingFolder:
    """A data set that the user added or changed is theirs: it stays, and new ones go around it."""

    def __init__(self, path: Path, destinations: Destinations) -> None:
        """Refuses a folder that must not be written to."""
        self.path, self._manifest = path, path / manifest.NAME
        if not path.exists():
            staging.require_writable(path)
            return
        if not path.is_dir():
            raise InputError(f"cannot record into {path}: it is a file; name a folder")
        if data_sets.sets_in(path) and not self._manifest.exists():
            raise InputError(
                f"{path} holds test data that normfold did not record; name another folder"
            )
        way_out = "delete the recording, or name another folder"
        destinations.claim(self._manifest, manifest.is_unchanged, way_out)
        for file in self._own_files():
            destinations.require_unread(file)

    def _own_files(self) -> list[Path]:
        """Those of the sets that are as they were recorded."""
        if not self._manifest.exists() or not self._manifest.stat().st_size:
            return []
        recorded, own = manifest.read(self._manifest).sets, []
        for name, hashes in recorded.items():
            files = list((self.path / name).glob("*.pb"))
            is_unchanged = hashes is None or all(
                hashes.get(file.name) == manifest.sha256(file.read_bytes()) for file in files
            )
            if is_unchanged and not (self.path / name).is_symlink():
                own += files
        return own

    def write(
        self, recording: Recording, model: onnx.ModelProto, sources: list[Path]
    ) -> list[Path]:
        """The tensors are as private as the `sources` of the inputs. Returns the user's sets.

        Everything is written aside first, so a full disk leaves the earlier recording whole.
        """
        staging.make_folder(self.path)
        with staging.naming_failures(self.path):
            old = self._own_files()
        own_sets = {file.parent for file in old}
        users = [path for path in data_sets.sets_in(self.path) if path not in own_sets]
        guards = [*access.with_their_folders(sources, self._manifest), *own_sets]
        with staging.staging(self._manifest, guards) as stage:
            replaced = access.statuses(old)
            renames, sets = [], dict[str, dict[str, str]]()
            for folder, tensors in zip(self._free_sets(users), recording.sets):
                hashes = sets[folder.name] = {}
                steps = recording.episodes if len(sets) == 1 else []
                for name, content in _files(*tensors, steps, model):
                    with stage.writing(removed=replaced) as (file, written):
                        file.write(content)
                    hashes[name] = manifest.sha256(content)
                    renames.append((written, folder / name))
            extras = {list(sets)[place]: extra for place, extra in recording.extras.items()}
            with stage.writing() as (file, new_manifest):
                file.write(manifest.encoded(manifest.Manifest(recording.about, dict(sets), extras)))
            # In this order, a kill leaves at worst a recording that lacks files.
            for path in old:
                path.unlink()
            new_manifest.replace(self._manifest)
            for written, path in renames:
                path.parent.mkdir(exist_ok=True)
                written.replace(path)
            for folder in own_sets - {path.parent for _, path in renames}:
                with suppress(OSError):  # The user keeps other files in it.
                    folder.rmdir()
        return users

    def _free_sets(self, users: list[Path]) -> Iterator[Path]:
        numbered = (self.path / f"{data_sets.PREFIX}{n}" for n in itertools.count())
        return (path for path in numbered if path not in users and not path.is_file())


def _files(
    feeds: Feeds, outputs: Feeds, steps: list[Episode], model: onnx.ModelProto
) -> Iterator[tuple[str, bytes]]:
    if steps:
        yield episode_files.NAME, episode_files.encoded(steps)
    inputs = [info for info in model.graph.input if info.name in feeds]
    for side, infos, values in (("input", inputs, feeds), ("output", model.graph.output, outputs)):
        for index, info in enumerate(infos):
            yield f"{side}_{index}.pb", data_sets.encoded(info, values[info.name])
