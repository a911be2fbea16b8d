"""Do two models, whatever made them, compute the same?"""

import io
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np

from normfold.commands import judging, paths, reporting
from normfold.graph.editable_model import EditableModel
from normfold.inputs.declared import required_inputs
from normfold.inputs.generate import require_usable
from normfold.inputs.sizes import Implied
from normfold.io import staging
from normfold.io.load import ModelLike, load
from normfold.io.stored_model import StoredModel
from normfold.options import Feeds, PathLike, RunOptions, Settings, listed
from normfold.passes.driver import Driver
from normfold.passes.recipe import Recipe
from normfold.passes.registry import MAKE_RUNNABLE, PASSES
from normfold.records import Report, Verdict
from normfold.report import stale
from normfold.report.files import write_report
from normfold.runners.runtime import Runtime
from normfold.runners.torch import TorchRunner
from normfold.verify import precision


def check(
    reference: ModelLike,
    candidate: ModelLike,
    *,
    eval: bool = False,
    save_inputs: PathLike | None = None,
    **options: Unpack[RunOptions],
) -> Report:
    """Compare two models layer by layer and end to end. The report is true only if they agree.

    The options mirror the flags of `normfold check`. Raises `InputError` for a bad model or option.
    """
    with stale.removed(listed(options.get("report")), reference, candidate):
        return _check_files(reference, candidate, eval, save_inputs, Settings.of(options))


def _check_files(
    reference: ModelLike,
    candidate: ModelLike,
    to_eval: bool,
    save_inputs: PathLike | None,
    settings: Settings,
) -> Report:
    sources = load(reference), load(candidate)
    paths.require_writable_reports(settings, *sources)
    for path in _input_files(Path(save_inputs)) if save_inputs is not None else ():
        paths.require_free(path, *sources)
        paths.require_not_data(path, settings.inputs, settings.custom_ops)
    report = reporting.new_report("check", sources[0], settings)
    report.candidate = reporting.model_info(sources[1], made_from=sources[0])
    for info, source in zip((report.reference, report.candidate), sources):
        reporting.add_hashes(info, source.origin.stamps if settings.reports else ())
    with Runtime(require_usable(sources[0], settings)) as runtime:
        if judging.has_providers(report, runtime):
            old, new = (_prepared(source, runtime, report, to_eval) for source in sources)
            outcomes = judging.judge(
                report, runtime, old.model, new.model, old.implied, layers=True
            )
            if not report:
                report.notes += _hints(old, new, report)
            failure = next((item for item in outcomes if item.has(Verdict.DIFFER)), None)
            if failure is not None and save_inputs is not None:
                _save_inputs(
                    failure.feeds or {}, failure.layer_feeds or {}, Path(save_inputs), report
                )
    write_report(report, *settings.reports)
    return report


def check_module(module: object, candidate: ModelLike, options: RunOptions) -> Report:
    """End to end only: a torch module has no tensors to pair."""
    settings, source = Settings.of(options), load(candidate)
    paths.require_writable_reports(settings, source)
    report = reporting.new_report("check", source, settings)
    inputs = [info.name for info in required_inputs(source.proto)]
    reference = TorchRunner(module, inputs, [info.name for info in source.proto.graph.output])
    with Runtime(require_usable(source, settings)) as runtime:
        if judging.has_providers(report, runtime):
            new = _prepared(source, runtime, report, to_eval=False)
            judging.judge(report, runtime, reference, new.model, new.implied, layers=False)
    write_report(report, *settings.reports)
    return report


class _Prepared(NamedTuple):
    """A model that is sorted, has no functions, and has an opset that runs."""

    model: StoredModel
    implied: Implied
    is_training: bool


def _prepared(source: StoredModel, runtime: Runtime, report: Report, to_eval: bool) -> _Prepared:
    model = EditableModel(source)
    own = replace(report, sites=[], rewrites=[], notes=[])  # Only the change of mode is reported.
    passes = [item for item in PASSES if item.changes_outputs] if to_eval else [MAKE_RUNNABLE]
    Driver(model, Recipe(), runtime, own).run(passes)
    return _Prepared(model.snapshot(as_declared=True), Implied.of(model.facts), model.is_training)


def _hints(reference: _Prepared, candidate: _Prepared, report: Report) -> Iterator[str]:
    """Differences that may be meant."""
    if not report.mode_changes and reference.is_training != candidate.is_training:
        yield "One model is in training mode; --eval compares their eval modes."
    old, new = (precision.of(side.model).numpy() for side in (reference, candidate))
    if old != new:
        yield (
            f"The reference computes in {old} and the candidate in {new}; "
            "--rtol and --atol say how much loss you accept."
        )


def _input_files(path: Path) -> tuple[Path, Path]:
    return path, path.parent / f"{path.stem}.layer{path.suffix}"


def _save_inputs(model: Feeds, layer: Feeds, path: Path, report: Report) -> None:
    for feeds, file, what in zip((model, layer), _input_files(path), ("model's", "faulty layer's")):
        if arrays := {k: v for k, v in feeds.items() if isinstance(v, np.ndarray)}:
            content = io.BytesIO()
            with zipfile.ZipFile(content, "w") as archive:  # np.savez reserves some names.
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array.astype(str) if array.dtype.kind == "O" else array)
            staging.write_atomically(file, content.getvalue())
            report.notes.append(f"The {what} inputs are saved in {file}.")
