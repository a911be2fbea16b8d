"""Run the passes on a model, and hand out the result only if it passes the gate."""

import copy
from collections.abc import Sequence, Set
from dataclasses import replace
from typing import Literal, NamedTuple, TypeVar, Unpack, overload

import onnx
import onnx_ir as ir

from normfold.commands import float16, judging, reporting
from normfold.commands.destinations import Destinations
from normfold.commands.output import Output
from normfold.commands.result import Result
from normfold.commands.simplifying import simplified
from normfold.errors import InputError, ParityError
from normfold.graph import functions
from normfold.graph.editable_model import EditableModel
from normfold.inputs.generate import require_usable
from normfold.inputs.sizes import Implied
from normfold.io.load import ModelLike, Program, load
from normfold.io.stored_model import StoredModel
from normfold.options import Data, PathLike, RunOptions, Settings, listed, require_choice
from normfold.passes.driver import Driver
from normfold.passes.half import clamps
from normfold.passes.recipe import Recipe
from normfold.passes.registry import PASSES
from normfold.providers import HOME
from normfold.records import Comparison, Report, Verdict
from normfold.report import stale
from normfold.report.files import write_report
from normfold.runners.runtime import Runtime
from normfold.targets import reach
from normfold.targets.target import OLDEST_RUNNABLE_OPSET
from normfold.verify.gate import Rigour
from normfold.verify.outcome import Outcome
from normfold.verify.pair import interface

Model = TypeVar("Model", bound=onnx.ModelProto | ir.Model | Program)


class OptimizeOptions(RunOptions, total=False):
    """The keyword arguments that mirror the flags of `normfold optimize`."""

    target: str | Sequence[str]
    fold_scales: bool
    freeze_weights: bool
    simplify: bool
    precision: Literal["float16-safe", "float16"] | None
    opset: Literal["auto", "keep"] | int
    skip: str | Sequence[str]
    calibrate: Data | None
    check: bool
    strict: bool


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
    wishes = options.pop("target", ()), options.pop("opset", "auto"), options.pop("skip", ())
    calibrate, check = options.pop("calibrate", None), options.pop("check", True)
    strict, fold_scales = options.pop("strict", False), options.pop("fold_scales", False)
    if (precision := options.pop("precision", None)) is not None:
        require_choice("precision", precision, ("float16-safe", "float16"))
    freeze_weights, simplify = options.pop("freeze_weights", False), options.pop("simplify", False)
    if strict and not check:
        raise InputError("--strict needs the checks that --no-check skips; give only one of them")
    settings = Settings.of(options)
    with Runtime(settings) as runtime:
        recipe = Recipe.of(*wishes, runtime.installed)
        recipe = replace(
            recipe,
            calibrate=calibrate,
            check=check,
            fold_scales=fold_scales,
            simplify=simplify,
            precision=precision,
        )
        if calibrate is not None and "batchnorm" in recipe.skip:
            raise InputError(
                "--calibrate changes what --skip batchnorm keeps; give only one of them"
            )
        source = load(model).frozen() if freeze_weights else load(model)
        destinations = output.destinations if output else Destinations()
        destinations.spare_data(calibrate)
        destinations.begin(settings, source)
        if output is not None:
            output.claim(source)
        report = reporting.new_report("optimize", source, settings)
        reporting.add_hashes(report.reference, source.origin.stamps if settings.reports else ())
        try:
            candidate = _rewrite_and_check(source, recipe, runtime, report)
            if report.verdict is Verdict.DIFFER or (strict and not report):
                raise ParityError(report)
        except ParityError:
            write_report(report, *settings.reports)
            raise
    result = Result[ModelLike](
        model, candidate, report, destinations, hashes=bool(settings.reports)
    )
    if output is not None:
        output.confirm(source, candidate)
        settings.progress("Writing", 0, 1)
        folder = destinations.folder(output.path.parent)
        result.save_in(folder, output.path, external_data=output.external_data)
    write_report(report, *settings.reports)
    return result


class Rewritten(NamedTuple):
    """The model with only its mode switched, the model with every rewrite, and what inputs fit."""

    reference: StoredModel
    candidate: StoredModel
    implied: Implied
    switched: Report  # As far as it tells how the reference came about.


def _rewrite_and_check(
    source: StoredModel, recipe: Recipe, runtime: Runtime, report: Report
) -> StoredModel:
    runs = recipe.check or recipe.calibrate is not None
    if runs and not judging.has_providers(report, runtime):
        raise ParityError(report)
    if recipe.check or recipe.precision:
        runtime.settings = require_usable(source, runtime.settings)
    rewritten, before = rewrite(source, recipe, runtime, report), None
    while True:
        result, outcomes = _checked(source, rewritten, recipe, runtime, report)
        hard = next((o.feeds for o in outcomes if o.has(Verdict.DIFFER) and o.feeds), None)
        if hard is None or report.rewrites == before:
            return result
        # A rewrite that passed on probes is inaccurate on this input. It alone is given up.
        recipe = replace(recipe, calibrate=None, hard_inputs=[*recipe.hard_inputs, hard])
        before = report.rewrites
        vars(report).update(vars(copy.deepcopy(rewritten.switched)))
        rewritten = rewrite(rewritten.reference, recipe, runtime, report)


def _checked(
    source: StoredModel, rewritten: Rewritten, recipe: Recipe, runtime: Runtime, report: Report
) -> tuple[StoredModel, list[Outcome]]:
    """The result in its precision, and what the gate found before any conversion."""
    reference, fused, implied, _ = rewritten
    candidate, converted, checks, is_unclamped = float16.lower(fused, recipe, runtime, report)
    if is_unclamped:
        reference, _ = clamps.removed(reference)
    result = converted or candidate
    if result is not fused:
        report.candidate = reporting.model_info(result, on_disk=False, made_from=source)
    if not recipe.check:
        report.explanation = "Not checked, as --no-check was given."
        return result, []
    found = list(checks)
    if error := interface.new_checker_error(source, result):
        detail = f"the result fails onnx's checker, which the input passes: {error}"
        found.append(Comparison("model", "the whole model", "cpu", Verdict.DIFFER, detail=detail))
    # An input that the target does not take may not load on the providers either.
    is_beyond = any(recipe.target.objections(source.traits)) or (
        source.traits.foreign_ops - candidate.traits.foreign_ops
    )
    # Each layer that differs was checked as a rewrite.
    outcomes = judging.judge(
        report,
        runtime,
        reference,
        candidate,
        implied,
        Rigour(layers=False),
        found=found,
        reference_provider=HOME if is_beyond else None,
    )
    lossy = []
    if converted is not None and report.verdict is not Verdict.DIFFER:
        doubt = None if report else report.explanation
        lossy = judging.judge(report, runtime, candidate, converted, implied, Rigour(lossy=True))
        if doubt and report:
            report.verdict, report.explanation = Verdict.INCONCLUSIVE, doubt
    if any(o.candidate_fails for o in (*outcomes, *lossy)):  # The input runs, and this does not.
        raise ParityError(report)
    return result, outcomes


def rewrite(source: StoredModel, recipe: Recipe, runtime: Runtime, report: Report) -> Rewritten:
    report.target = recipe.target.name
    model = EditableModel(source, _functions_to_inline(source, recipe, runtime))
    reference, implied, switch = source, Implied.of(model.facts), report
    if 0 < source.opset < OLDEST_RUNNABLE_OPSET and recipe.opset == "keep":
        report.notes.append(f"Nothing was done: opset {source.opset} must be raised to 7 first.")
    else:
        driver = Driver(model, recipe, runtime, report)
        driver.run(item for item in PASSES if item.changes_outputs)
        if recipe.check and (report.mode_changes or source.opset < OLDEST_RUNNABLE_OPSET):
            reference = model.snapshot()
        # The sites that remain in the graph would be found a second time.
        gone = [site for site in report.sites if site.outcome == "removed"]
        switch = copy.deepcopy(replace(report, sites=gone))
        if recipe.simplify:
            is_outdated = reference is source and (model.editor.changed or source.proto.functions)
            switched = model.snapshot() if is_outdated else reference
            if simpler := simplified(switched, implied, recipe, runtime, report):
                model = EditableModel(simpler, inline=set())
                driver = driver.moved_to(model)
        driver.run(item for item in PASSES if not item.changes_outputs)
    must_inline = model.source.proto.functions and not recipe.target.takes_functions
    candidate = model.snapshot() if model.editor.changed or must_inline else model.source
    report.candidate = reporting.model_info(candidate, on_disk=False, made_from=source)
    _note_reach(source, candidate, recipe, report)
    return Rewritten(reference, candidate, implied, switch)


def _note_reach(source: StoredModel, result: StoredModel, recipe: Recipe, report: Report) -> None:
    target = recipe.target
    if problem := next(target.objections(result.traits), None):
        refusals = (
            site for site in report.sites if site.outcome == "left" and site.form in problem
        )
        why = next((f", which stays as {s.because}" for s in refusals if s.form and s.because), "")
        raise InputError(
            f"the model is beyond {target.name}: {problem}{why}; "
            "export it anew, or name another --target"
        )
    if result.traits.foreign_ops and not target.takes_onnxruntime_ops:
        names = ", ".join(sorted(result.traits.foreign_ops))
        report.notes.append(
            f"The model has ops from outside the standard, which {target.name} may not load: "
            f"{names}."
        )
    if sentence := reach.narrowed(source.traits, result.traits):
        report.notes.append(sentence)


def _functions_to_inline(
    source: StoredModel, recipe: Recipe, runtime: Runtime
) -> Set[ir.OperatorIdentifier] | None:
    """Those in which a trial run changes something. The others stay functions."""
    needs_all = recipe.calibrate is not None or not recipe.target.takes_functions
    if not source.proto.functions or needs_all:
        return None
    trial, unread = EditableModel(source), Report("optimize", reporting.model_info(source))
    Driver(trial, replace(recipe, check=False), runtime, unread).run(PASSES)
    return functions.homes(trial.editor.removed)
