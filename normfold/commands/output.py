"""Where the `optimize` command writes its model, and what it may replace there."""

from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from normfold.commands.destinations import Destinations, is_replaceable
from normfold.errors import InputError
from normfold.io import neighbours, save, tensors
from normfold.io.stored_model import StoredModel
from normfold.verify.pair import interface


class Naming(Enum):
    """How the user came to name an output."""

    BY_FLAG = auto()  # With -o, which replaces any file.
    BY_POSITION = auto()  # It may be a second model, which a shell put there for `*.onnx`.
    AFTER_THE_MODEL = auto()


@dataclass
class Output:
    """The path of a result, among the other files of its command."""

    path: Path
    naming: Naming
    external_data: bool = False
    destinations: Destinations = field(default_factory=Destinations)
    _stamp: tuple[int, int, int] | None = None  # Of the file that was there at the claim.

    def claim(self, source: StoredModel) -> None:
        self.destinations.claim(
            self.path,
            self._may_replace,
            f"delete it, or replace it with `normfold optimize MODEL -o {self.path}`",
            is_input=save.is_origin(self.path, source.origin),
        )
        folder = self.destinations.folder(self.path.parent)
        save.require_usable_output(self.path, source.origin, folder)
        self._stamp = self._present_stamp()
        self._require_same_interface(source, None)

    def confirm(self, source: StoredModel, result: StoredModel) -> None:
        """The work may have taken long, and only now are the result's outputs known."""
        is_new = self._present_stamp() != self._stamp
        if is_new and not is_replaceable(self.path, self._may_replace):
            raise InputError(f"{self.path} was written while normfold ran; choose another name")
        self._require_same_interface(source, result)

    def _may_replace(self, path: Path) -> bool:
        return self.naming is Naming.BY_FLAG or save.is_derived(path)

    def _present_stamp(self) -> tuple[int, int, int] | None:
        return tensors.stamp(self.path) if self.path.exists() else None

    def _require_same_interface(self, source: StoredModel, result: StoredModel | None) -> None:
        """Until there is a `result` only the inputs are compared, as eval mode may drop outputs."""
        if self.naming is not Naming.BY_POSITION or save.is_origin(self.path, source.origin):
            return
        earlier = neighbours.model_at(self.path)
        compare = interface.input_differences if result is None else interface.differences
        if earlier is not None and compare((result or source).proto, earlier):
            raise InputError(
                f"{self.path} exists and has other inputs or outputs than the model; optimize "
                f"takes one model at a time, and `-o {self.path}` replaces that file"
            )
