"""Refuse, before the work starts, to write where a command cannot or must not."""

from pathlib import Path

from normfold.errors import InputError
from normfold.inputs import files
from normfold.io import save, staging
from normfold.io.stored_model import StoredModel
from normfold.options import Data, Settings
from normfold.report.files import renderer


def require_writable_reports(settings: Settings, *sources: StoredModel) -> None:
    for path in settings.reports:
        renderer(path)
        require_free(path, *sources)


def require_free(path: Path, *sources: StoredModel) -> None:
    staging.require_writable(path)
    for source in sources:
        save.require_not_source(path, source.origin)


def require_not_data(path: Path, *given: Data | None) -> None:
    if any(files.holds(item, path) for item in given):
        raise InputError(f"cannot write {path}: this command reads it; choose another name")
