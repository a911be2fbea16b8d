"""The parity gate: do two models, whatever made them, compute the same?"""

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Unpack

import numpy as np

from normfold.graph import staging
from normfold.graph.load import ModelLike, load
from normfold.graph.snapshot import Snapshot
from normfold.graph.workspace import Workspace
from normfold.options import Feeds, PathLike, RunOptions, Settings, listed
from normfold.pipeline import describe, modes
from normfold.pipeline.driver import Driver
from normfold.records import Comparison, Report, Verdict
from normfold.report import stale
from normfold.report.files import write_report
from normfold.verify import compare, interface
from normfold.verify.edges import EdgeCheck
from normfold.verify.inputs import require_usable
from normfold.verify.layers import LayerCheck
from normfold.verify.runnable import is_training
from normfold.verify.runtime import Runtime
from normfold.verify.torch_module import ModuleCheck
from normfold.verify.whole import Outcome, WholeCheck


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
    describe.require_writable_reports(settings, *sources)
    for path in _input_files(Path(save_inputs)) if save_inputs is not None else ():
        describe.require_free(path, *sources)
        describe.require_not_data(path, settings.inputs, settings.custom_ops)
    report = describe.new_report("check", sources[0], settings)
    report.candidate = describe.model_info(sources[1])
    for info, source in zip((report.reference, report.candidate), sources):
        describe.add_hashes(info, source.origin.stamps if settings.reports else ())
    with Runtime(require_usable(sources[0], settings)) as runtime:
        if missing := runtime.missing_provider():
            report.verdict, report.explanation = Verdict.INCONCLUSIVE, f"{missing}."
        else:
            old, new = (_prepared(source, runtime, report, to_eval) for source in sources)
            failure = _compare(old, new, runtime, report)
            if failure is not None and save_inputs is not None:
                _save_inputs(*failure, Path(save_inputs), report)
    write_report(report, *settings.reports)
    return report


def check_module(module: object, candidate: ModelLike, options: RunOptions) -> Report:
    """End to end only: a torch module has no tensors to pair."""
    settings, source = Settings.of(options), load(candidate)
    describe.require_writable_reports(settings, source)
    report = describe.new_report("check", source, settings)
    with Runtime(require_usable(source, settings)) as runtime:
        if missing := runtime.missing_provider():
            report.verdict, report.explanation = Verdict.INCONCLUSIVE, f"{missing}."
        else:
            model = _prepared(source, runtime, report, to_eval=False)
            describe.note_runtime(report, model, runtime)
            for provider in settings.providers:
                report.comparisons += (
                    ModuleCheck(runtime, provider, module, model).run().comparisons
                )
            describe.conclude(report, report.comparisons)
    write_report(report, *settings.reports)
    return report


def _prepared(source: Snapshot, runtime: Runtime, report: Report, to_eval: bool) -> Snapshot:
    """Sorted, without functions, at an opset that runs, and in eval mode if that is asked for."""
    workspace = Workspace(source)
    driver = Driver(workspace, runtime, mode_changes=report.mode_changes)
    driver.make_runnable()
    if to_eval:
        modes.remove_dropouts(driver)
        modes.freeze_batch_norms(driver)
        report.dropped_outputs += driver.dropped_outputs
    return workspace.snapshot(as_declared=True)


def _compare(
    reference: Snapshot, candidate: Snapshot, runtime: Runtime, report: Report
) -> tuple[Feeds, Feeds] | None:
    """Fills in the report. On a mismatch, returns the model's inputs and the faulty layer's."""
    describe.note_runtime(report, reference, runtime)
    report.comparisons = [
        Comparison("model", "the interface", report.providers[0], Verdict.DIFFER, detail=detail)
        for detail in interface.differences(reference.proto, candidate.proto)
    ]
    failure = None
    for provider in () if report.comparisons else report.providers:
        usual = WholeCheck(runtime, provider, reference, candidate)
        whole, layers = usual.run(), Outcome()
        runs = whole.feeds is not None and any(item.scope == "output" for item in whole.comparisons)
        if runs and whole.feeds is not None and runtime.settings.tolerance is None:
            layers = LayerCheck(runtime, provider, reference, candidate, whole.feeds).run()
        found = [*layers.comparisons, *whole.comparisons]
        if runs and not describe.first(found, Verdict.DIFFER):
            edges = EdgeCheck(usual).run()
            found += edges.comparisons
            whole.feeds = edges.feeds
        if failure is None and describe.first(found, Verdict.DIFFER):
            failure = whole.feeds or {}, layers.feeds or {}
        report.comparisons += found
        report.notes += whole.notes
    describe.conclude(report, report.comparisons)
    if not report:
        report.notes += _hints(reference, candidate, report)
    return failure


def _hints(reference: Snapshot, candidate: Snapshot, report: Report) -> Iterator[str]:
    """Differences that may be meant."""
    if not report.mode_changes and is_training(reference.proto) != is_training(candidate.proto):
        yield "One model is in training mode; --eval compares their eval modes."
    old, new = (compare.precision(model.proto).numpy() for model in (reference, candidate))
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
