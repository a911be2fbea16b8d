"""Where the `optimize` command writes its model, and what it may replace there."""

from dataclasses import dataclass
from pathlib import Path

from normfold.errors import InputError
from normfold.graph import neighbours, protos, save, wire
from normfold.graph.snapshot import Snapshot
from normfold.options import Data, Settings
from normfold.pipeline import describe
from normfold.verify import interface
from normfold.verify.runnable import is_training


@dataclass
class Output:
    """A path `by_position` may be a second model, which a shell put there for `*.onnx`."""

    path: Path
    external_data: bool = False
    by_position: bool = False

    def require_usable(self, source: Snapshot, settings: Settings, calibrate: Data | None) -> None:
        describe.require_not_data(self.path, settings.inputs, settings.custom_ops, calibrate)
        save.require_usable_output(self.path, source.origin)
        if self.path.resolve() in (report.resolve() for report in settings.reports):
            raise InputError(f"{self.path} is both the output and a report; choose another name")
        is_taken = self.path.exists() and self.path.stat().st_size > 0
        if self.by_position and is_taken and not save.is_origin(self.path, source.origin):
            self._require_earlier_result(source)

    def _require_earlier_result(self, source: Snapshot) -> None:
        earlier, problem = neighbours.model_at(self.path), "is no result of normfold"
        with self.path.open("rb") as file:
            is_ours = earlier is not None and wire.is_signed(file, earlier.ir_version)
        if earlier is not None and is_ours:
            model = protos.copied(source.proto)
            if is_training(model):  # Eval mode drops the outputs that hold running statistics.
                names = {info.name for info in earlier.graph.output}
                del model.graph.output[:]
                model.graph.output.extend(i for i in source.proto.graph.output if i.name in names)
            if not interface.differences(model, earlier):
                return
            problem = "has other inputs or outputs than the model"
        raise InputError(
            f"{self.path} exists and {problem}; optimize takes one model at a time, and "
            f"`-o {self.path}` replaces that file"
        )
