"""What `optimize` returns."""

import copy
import os
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar, cast

import onnx
import onnx_ir as ir

from normfold.commands import reporting
from normfold.commands.destinations import Destinations
from normfold.io import load, save
from normfold.io.neighbours import Folder
from normfold.io.stored_model import StoredModel
from normfold.options import PathLike
from normfold.records import Report

Model = TypeVar("Model")


class Result(Generic[Model]):
    """An optimized model, whose unchanged weights are still in the input's files."""

    def __init__(
        self,
        given: load.ModelLike,
        stored: StoredModel,
        report: Report,
        destinations: Destinations,
        *,
        hashes: bool,
    ) -> None:
        self.report = report
        self._given, self._snapshot, self._hashes = given, stored, hashes
        self._destinations = destinations

    @cached_property
    def model(self) -> Model:
        """Of the same kind as the model that was given; for a path, a ModelProto."""
        save.require_unchanged(self._snapshot.origin)
        if isinstance(self._given, str | os.PathLike | onnx.ModelProto):
            return cast(Model, self._snapshot.to_proto())
        model = self._snapshot.for_caller().to_ir()
        if isinstance(self._given, ir.Model):
            return cast(Model, model)
        program = copy.copy(self._given)
        program.model = model
        vars(program)["_inference_session"] = None  # It would go on running the old model.
        return cast(Model, program)

    def save(self, path: PathLike, *, external_data: bool = False) -> None:
        """Write the model atomically. Weights go into a data file if they came from one."""
        self.save_in(Folder(Path(path).parent), Path(path), external_data=external_data)

    def save_in(self, folder: Folder, path: Path, *, external_data: bool) -> None:
        """For a command that has searched the folder already."""
        in_place = save.is_origin(path, self._snapshot.origin)
        if not in_place:
            self._destinations.require_unread(path)
        written = save.save(self._snapshot, path, folder, external_data=external_data)
        if in_place:
            self._snapshot = load.load(path)
        info = self.report.candidate
        assert info is not None
        info.path, info.size, info.sha256 = str(path), sum(f.stat().st_size for f in written), {}
        reporting.add_hashes(info, written if self._hashes else ())
