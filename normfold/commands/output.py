"""Where the `optimize` command writes its model, and what it may replace there."""

from dataclasses import dataclass
from pathlib import Path

from normfold.commands import paths
from normfold.errors import InputError
from normfold.io import neighbours, save
from normfold.io.stored_model import StoredModel
from normfold.options import Data, Settings
from normfold.verify import interface


@dataclass
class Output:
    """A path `by_position` may be a second model, which a shell put there for `*.onnx`."""

    path: Path
    external_data: bool = False
    by_position: bool = False

    def require_usable(
        self, source: StoredModel, settings: Settings, calibrate: Data | None
    ) -> None:
        paths.require_not_data(self.path, settings.inputs, settings.custom_ops, calibrate)
        save.require_usable_output(self.path, source.origin)
        if self.path.resolve() in (report.resolve() for report in settings.reports):
            raise InputError(f"{self.path} is both the output and a report; choose another name")
        self.require_replaceable(source, None)

    def require_replaceable(self, source: StoredModel, result: StoredModel | None) -> None:
        """Until there is a `result` only the inputs are compared, as eval mode may drop outputs."""
        is_taken = self.path.exists() and self.path.stat().st_size > 0
        if not (self.by_position and is_taken) or save.is_origin(self.path, source.origin):
            return
        earlier = neighbours.model_at(self.path)
        problem = "is no result that normfold made from another file"
        if earlier is not None and save.is_derived(self.path):
            compare = interface.input_differences if result is None else interface.differences
            if not compare((result or source).proto, earlier):
                return
            problem = "has other inputs or outputs than the model"
        raise InputError(
            f"{self.path} exists and {problem}; optimize takes one model at a time, and "
            f"`-o {self.path}` replaces that file"
        )
