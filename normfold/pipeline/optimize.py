"""prepare → eval mode → constants → fuse → fold → check."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from typing import Literal, TypeVar, Unpack, overload

import onnx
import onnx_ir as ir

from normfold.errors import InputError, ParityError
from normfold.graph import functions
from normfold.graph.load import ModelLike, Program, load
from normfold.graph.snapshot import Snapshot
from normfold.graph.workspace import Workspace
from normfold.options import Data, PathLike, RunOptions, Settings, listed, require_choice
from normfold.pipeline import calibration, describe, fusion, modes
from normfold.pipeline.driver import Driver
from normfold.pipeline.folding import FoldStage
from normfold.pipeline.output import Output
from normfold.pipeline.result import Result
from normfold.records import Comparison, Report, Verdict
from normfold.report import stale
from normfold.report.files import write_report
from normfold.rules import catalog
from normfold.target import OLDEST_RUNNABLE_OPSET, Target
from normfold.verify import interface
from normfold.verify.inputs import require_usable
from normfold.verify.runtime import Runtime
from normfold.verify.whole import WholeCheck

Model = TypeVar("Model", bound=onnx.ModelProto | ir.Model | Program)


class OptimizeOptions(RunOptions, total=False):
    target: str
    opset: Literal["auto", "keep"] | int
    skip: str | Sequence[str]
    calibrate: Data | None
    check: bool
    strict: bool


@dataclass(frozen=True)
class Recipe:
    target: Target
    opset: str | int
    skip: list[str]
    calibrate: Data | None = None
    check: bool = False

    @classmethod
    def of(cls, target: str, opset: str | int, skip: str | Sequence[str]) -> "Recipe":
        require_choice("target", target, map(str, Target))
        rules = [rule.lower() for rule in listed(skip)]
        for rule in rules:
            require_choice("rule", rule, catalog.RULES)
        newest = onnx.defs.onnx_opset_version()
        if opset not in ("auto", "keep", *range(OLDEST_RUNNABLE_OPSET, newest + 1)):
            raise InputError(
                f"unknown opset {opset!r}; give auto, keep, or a number from "
                f"{OLDEST_RUNNABLE_OPSET} to {newest}"
            )
        return cls(Target(target), opset, rules)


@overload
def optimize(model: PathLike, **options: Unpack[OptimizeOptions]) -> Result[onnx.ModelProto]: ...
@overload
def optimize(model: Model, **options: Unpack[OptimizeOptions]) -> Result[Model]: ...
def optimize(model: ModelLike, **options: Unpack[OptimizeOptions]) -> Result[ModelLike]:  # type: ignore[misc]
    """Fold, fuse and check a model's norms. The model that is given is left untouched.

    The options mirror the flags of `normfold optimize`; `check=False` is `--no-check`. Raises
    `InputError` for a bad model or option, and `ParityError` if the result must not be used.
    """
    with stale.removed(listed(options.get("report")), model):
        return optimize_to(None, model, options)


def optimize_to(
    output: Output | None, model: ModelLike, options: OptimizeOptions
) -> Result[ModelLike]:
    """`optimize`, which also saves the result before it writes the reports."""
    options = options.copy()
    recipe = Recipe.of(
        options.pop("target", "onnxruntime"), options.pop("opset", "auto"), options.pop("skip", ())
    )
    recipe = replace(
        recipe, calibrate=options.pop("calibrate", None), check=options.pop("check", True)
    )
    strict = options.pop("strict", False)
    if strict and not recipe.check:
        raise InputError("--strict needs the checks that --no-check skips; give only one of them")
    if recipe.calibrate is not None and catalog.BATCH_NORM in recipe.skip:
        raise InputError("--calibrate changes what --skip batchnorm keeps; give only one of them")
    settings = Settings.of(options)
    source = load(model)
    describe.require_writable_reports(settings, source)
    if output is not None:
        output.require_usable(source, settings, recipe.calibrate)
    report = describe.new_report("optimize", source, settings)
    describe.add_hashes(report.reference, source.origin.stamps if settings.reports else ())
    try:
        with Runtime(settings) as runtime:
            candidate = _rewrite_and_check(source, recipe, runtime, report)
        if report.verdict is Verdict.DIFFER or (strict and not report):
            raise ParityError(report)
    except ParityError:
        write_report(report, *settings.reports)
        raise
    result: Result[ModelLike] = Result(model, candidate, report, hashes=bool(settings.reports))
    if output is not None:
        settings.progress("Writing", 0, 1)
        result.save(output.path, external_data=output.external_data)
    write_report(report, *settings.reports)
    return result


def _rewrite_and_check(
    source: Snapshot, recipe: Recipe, runtime: Runtime, report: Report
) -> Snapshot:
    runs = recipe.check or recipe.calibrate is not None
    if runs and (missing := runtime.missing_provider()):
        report.verdict, report.explanation = Verdict.INCONCLUSIVE, f"{missing}."
        raise ParityError(report)
    if recipe.check:
        runtime.settings = require_usable(source, runtime.settings)
    reference, candidate = rewrite(source, recipe, runtime, report)
    if not recipe.check:
        report.explanation = "Not checked, as --no-check was given."
        return candidate
    found = []
    if (error := interface.checker_error(candidate)) and not interface.checker_error(source):
        detail = f"the result fails onnx's checker, which the input passes: {error}"
        found.append(Comparison("model", "the whole model", "cpu", Verdict.DIFFER, detail=detail))
    for provider in runtime.settings.providers:
        outcome = WholeCheck(runtime, provider, reference, candidate).run()
        if outcome.candidate_fails:  # The input runs, so the rewrite broke it.
            outcome.comparisons[-1].verdict = Verdict.DIFFER
        found += outcome.comparisons
        report.notes += outcome.notes
    report.comparisons += found
    describe.note_runtime(report, reference, runtime)
    describe.conclude(report, found)
    return candidate


def rewrite(
    source: Snapshot, recipe: Recipe, runtime: Runtime, report: Report
) -> tuple[Snapshot, Snapshot]:
    """Returns the model with only its mode switched, and the model with every rewrite."""
    report.target = recipe.target.value
    workspace = Workspace(source, _functions_to_inline(source, recipe, runtime))
    driver = Driver(workspace, runtime, recipe.target, recipe.skip, recipe.check)
    reference = source
    if 0 < source.opset < OLDEST_RUNNABLE_OPSET and recipe.opset == "keep":
        driver.notes.append(f"Nothing was done: opset {source.opset} must be raised to 7 first.")
    else:
        driver.make_runnable()
        modes.remove_dropouts(driver)
        if recipe.calibrate is not None:
            report.drift = calibration.calibrate(driver, recipe.calibrate)
        modes.freeze_batch_norms(driver)
        is_old = source.opset < OLDEST_RUNNABLE_OPSET
        if recipe.check and (driver.mode_changes or is_old):
            reference = workspace.snapshot()
        _keep_function(driver, recipe)
    candidate = workspace.snapshot() if workspace.editor.changed else source
    report.candidate = describe.model_info(candidate, on_disk=False)
    report.sites, report.rewrites, report.notes = driver.sites, driver.rewrites, driver.notes
    report.mode_changes, report.dropped_outputs = driver.mode_changes, driver.dropped_outputs
    report.comparisons = driver.comparisons
    return reference, candidate


def _keep_function(driver: Driver, recipe: Recipe) -> None:
    """The stages that leave the outputs as they are."""
    fusion.evaluate_constant_norms(driver)
    fusion.fuse_norms(driver, recipe.opset)
    FoldStage(driver).run()


def _functions_to_inline(
    source: Snapshot, recipe: Recipe, runtime: Runtime
) -> Set[ir.OperatorIdentifier] | None:
    """Those in which a trial run changes something. The others stay functions."""
    if not source.proto.functions or recipe.calibrate is not None:
        return None
    trial = Workspace(source)
    driver = Driver(trial, runtime, recipe.target, recipe.skip)
    driver.make_runnable()
    modes.remove_dropouts(driver)
    modes.freeze_batch_norms(driver)
    _keep_function(driver, recipe)
    return functions.homes(trial.editor.removed)
