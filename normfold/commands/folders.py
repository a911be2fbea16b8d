"""`optimize` and `check` for an export of several files. One bad file does not stop the rest."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack, cast

from normfold.commands.companions import Companions
from normfold.commands.destinations import Destinations
from normfold.commands.optimize import OptimizeOptions, optimize_to
from normfold.commands.output import Naming, Output
from normfold.errors import InputError, ParityError
from normfold.io import staging
from normfold.io.tree import Tree
from normfold.options import PathLike, listed
from normfold.records import ModelInfo, Part, Report, Verdict
from normfold.report import stale
from normfold.report.files import write_report
from normfold.runners.torch.checkpoint import Checkpoint

_BY_SEVERITY = (Verdict.DIFFER, Verdict.INCONCLUSIVE, Verdict.UNCHECKED, Verdict.AGREE)


def optimize_files(
    sources: PathLike | Sequence[PathLike],
    output_dir: PathLike,
    *,
    external_data: bool = False,
    **options: Unpack[OptimizeOptions],
) -> Report:
    """Optimize files, and the models in folders, into the same tree under `output_dir`.

    A folder's small files, such as its configuration, are copied along. The report has one of
    `parts` for each model, and raises for none of them.
    """
    given, folder = list(map(Path, listed(sources))), Path(output_dir)
    reports, destinations = listed(options.pop("report", None)), Destinations()
    options = cast(OptimizeOptions, _reusable(dict(options)))

    def optimized(source: Path, name: Path) -> Report:
        staging.make_folder((folder / name).parent)
        output = Output(folder / name, Naming.AFTER_THE_MODEL, external_data, destinations)
        return optimize_to(output, source, options).report

    with stale.removed(reports, *given):
        # Of several folders, each keeps its own name.
        tops = {path: Path(path.resolve().name if given[1:] else "") for path in given}
        trees = {path: Tree.of(path, without=folder) for path in given if path.is_dir()}
        models = _mirrored(tops, trees, folder)
        companions = [Companions(tree, folder / tops[path]) for path, tree in trees.items()]
        staging.make_folder(folder)
        destinations.spare([*models.values(), *(p for own in companions for p in own.sources)])
        destinations.spare_data(options.get("inputs"), options.get("calibrate"))
        destinations.claim_reports(map(Path, reports))
        parts = [_part(name, partial(optimized, source, name)) for name, source in models.items()]
        notes = [note for tree in trees.values() for note in tree.notes]
        for own in companions:
            parts += own.copy(destinations)
            notes += own.notes()
        return _written("optimize", ", ".join(map(str, given)), folder, parts, reports, notes)


def check_folders(
    reference: Path, candidate: Path, check: Callable[..., Report], options: dict[str, Any]
) -> Report:
    """Each model against its namesake in the other folder."""
    reports, options = listed(options.pop("report", None)), _reusable(options)
    if options.get("save_inputs") is not None:
        raise InputError("--save-inputs is for one pair of models; check that pair alone")
    trees = Tree.of(reference, without=candidate), Tree.of(candidate, without=reference)
    old, new = (set(tree.models) for tree in trees)
    is_checkpoint = not old and Checkpoint.is_in(reference)  # It stands for each of them.
    old = new if is_checkpoint else old
    if not old:
        raise InputError(
            f"{reference} holds no .onnx file; give two folders of models, or two models"
        )
    destinations = Destinations()
    destinations.spare_data(options.get("inputs"))
    destinations.claim_reports(map(Path, reports))

    def checked(name: Path) -> Report:
        if name in new:
            return check(
                reference if is_checkpoint else reference / name, candidate / name, **options
            )
        missing = Report("check", _described(reference / name), verdict=Verdict.DIFFER)
        missing.explanation = f"{candidate} has no such model."
        return missing

    parts = [_part(name, partial(checked, name)) for name in sorted(old)]
    notes = [note for tree in trees for note in tree.notes]
    notes += (
        f"{reference} has no {name.as_posix()}, which was not checked."
        for name in sorted(new - old)
    )
    return _written("check", reference, candidate, parts, reports, notes)


def _reusable(options: dict[str, Any]) -> dict[str, Any]:
    """The first model would use an iterator up."""
    return {k: list(v) if isinstance(v, Iterator) else v for k, v in options.items()}


def _mirrored(tops: dict[Path, Path], trees: dict[Path, Tree], folder: Path) -> dict[Path, Path]:
    """The source of each result, by its path below the output `folder`."""
    found: dict[Path, Path] = {}
    for path, top in tops.items():
        own = {Path(path.name): path}
        if path in trees:
            own = {top / name: path / name for name in trees[path].models}
        if not own:
            raise InputError(f"{path} holds no .onnx file; check the path")
        for name, source in own.items():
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
