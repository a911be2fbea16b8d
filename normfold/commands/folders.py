"""`optimize` and `check` for an export of several files. One bad file does not stop the rest."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from normfold.commands.optimize import OptimizeOptions, optimize_to
from normfold.commands.output import Output
from normfold.errors import InputError, ParityError
from normfold.io import staging
from normfold.options import PathLike, listed
from normfold.records import ModelInfo, Part, Report, Verdict
from normfold.report import stale
from normfold.report.files import renderer, write_report

_BY_SEVERITY = (Verdict.DIFFER, Verdict.INCONCLUSIVE, Verdict.UNCHECKED, Verdict.AGREE)


def optimize_files(
    sources: PathLike | Sequence[PathLike],
    output_dir: PathLike,
    *,
    external_data: bool = False,
    **options: Unpack[OptimizeOptions],
) -> Report:
    """Optimize files, and the models in folders, into the same tree under `output_dir`.

    The report has one of `parts` for each model, and raises for none of them.
    """
    given, folder = list(map(Path, listed(sources))), Path(output_dir)
    reports = listed(options.pop("report", None))

    def optimized(source: Path, name: Path) -> Report:
        with staging.staging(folder / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        output = Output(folder / name, external_data, by_position=True)
        return optimize_to(output, source, options).report

    with stale.removed(reports, *given):
        models = _mirrored(given, folder)
        with staging.staging(folder):
            folder.mkdir(parents=True, exist_ok=True)
        _require_writable(reports, list(models.values()))
        parts = [_part(name, partial(optimized, source, name)) for name, source in models.items()]
        return _written("optimize", ", ".join(map(str, given)), folder, parts, reports)


def check_folders(
    reference: Path, candidate: Path, check: Callable[..., Report], options: dict[str, Any]
) -> Report:
    """Each model against its namesake in the other folder."""
    reports = listed(options.pop("report", None))
    if options.get("save_inputs") is not None:
        raise InputError("--save-inputs is for one pair of models; check that pair alone")
    old, new = set(_models_in(reference, candidate)), set(_models_in(candidate, reference))
    if not old:
        raise InputError(
            f"{reference} holds no .onnx file; give two folders of models, or two models"
        )
    _require_writable(reports, [*(reference / n for n in old), *(candidate / n for n in new)])

    def checked(name: Path) -> Report:
        if name in new:
            return check(reference / name, candidate / name, **options)
        missing = Report("check", _described(reference / name), verdict=Verdict.DIFFER)
        missing.explanation = f"{candidate} has no such model."
        return missing

    parts = [_part(name, partial(checked, name)) for name in sorted(old)]
    notes = [
        f"{reference} has no {name.as_posix()}, which was not checked."
        for name in sorted(new - old)
    ]
    return _written("check", reference, candidate, parts, reports, notes)


def _models_in(folder: Path, other: Path) -> Iterator[Path]:
    """Relative to the folder. Hidden ones are left out, as is the `other` folder."""
    is_inside = folder.resolve() in other.resolve().parents
    for place, inner, files in os.walk(folder):
        skipped = {n for n in inner if is_inside and Path(place, n).resolve() == other.resolve()}
        inner[:] = sorted(
            name for name in inner if not name.startswith(".") and name not in skipped
        )
        for name in sorted(files):
            if name.lower().endswith(".onnx") and not name.startswith("."):
                yield Path(place, name).relative_to(folder)


def _mirrored(given: list[Path], folder: Path) -> dict[Path, Path]:
    """The source of each result. Of several folders, each keeps its own name."""
    found: dict[Path, Path] = {}
    for path in given:
        top = Path(path.resolve().name if given[1:] else "")
        inside = {top / n: path / n for n in _models_in(path, folder)} if path.is_dir() else None
        if inside == {}:
            raise InputError(f"{path} holds no .onnx file; check the path")
        for name, source in (inside or {Path(path.name): path}).items():
            if found.setdefault(name, source).resolve() != source.resolve():
                raise InputError(
                    f"{found[name]} and {source} would both become {folder / name}; "
                    "give their folders"
                )
    if not found:
        raise InputError("there is no model to optimize; give a file or a folder")
    sources = {source.resolve() for source in found.values()}
    if clash := next((name for name in found if (folder / name).resolve() in sources), None):
        raise InputError(f"{folder / clash} is one of the models; name another --output-dir")
    return found


def _require_writable(reports: list[PathLike], models: list[Path]) -> None:
    for path in map(Path, reports):
        renderer(path)
        staging.require_writable(path)
        if path.resolve() in map(Path.resolve, models):
            raise InputError(f"cannot write {path}: this command reads it; choose another name")


def _part(name: Path, work: Callable[[], Report]) -> Part:
    try:
        return Part(name.as_posix(), work())
    except ParityError as error:
        return Part(name.as_posix(), error.report, is_withheld=True)
    except InputError as error:
        return Part(name.as_posix(), None, str(error))


def _described(path: PathLike) -> ModelInfo:
    return ModelInfo(str(path), 0, 0, 0, 0, "")


def _written(
    command: str,
    old: PathLike,
    new: Path,
    parts: list[Part],
    reports: list[PathLike],
    notes: Sequence[str] = (),
) -> Report:
    whole = Report(command, _described(old), _described(new), parts=parts, notes=list(notes))
    verdicts = [
        part.report.verdict if part.report is not None else Verdict.INCONCLUSIVE for part in parts
    ]
    whole.verdict = min(verdicts, key=_BY_SEVERITY.index)
    counts = Counter(part.outcome for part in parts)
    whole.explanation = (
        f"Of {len(parts)}: " + ", ".join(f"{n} {what}" for what, n in counts.items()) + "."
    )
    for part in parts:
        if part.report is not None:
            whole.versions, whole.seed = part.report.versions | whole.versions, part.report.seed
            whole.providers = whole.providers or part.report.providers
    write_report(whole, *reports)
    return whole
