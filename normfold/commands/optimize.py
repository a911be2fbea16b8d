"""Run the passes on a model, and hand out the result only if it passes the gate."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, TypeVar, Unpack, overload

import onnx
import onnx_ir as ir

from normfold import providers
from normfold.analysis import calls
from normfold.commands import judging, reporting
from normfold.commands.destinations import Destinations
from normfold.commands.output import Output
from normfold.commands.result import Result
from normfold.errors import InputError, ParityError
from normfold.graph import wrapping
from normfold.inputs.generate import require_usable
from normfold.io.load import ModelLike, Program, load
from normfold.io.stored_model import StoredModel
from normfold.options import Data, PathLike, RunOptions, Settings, listed
from normfold.passes import pipeline
from normfold.passes.pipeline import Rewritten
from normfold.passes.recipe import Recipe
from normfold.providers import HOME
from normfold.records import Comparison, Report, Verdict
from normfold.report import stale
from normfold.report.files import write_report
from normfold.runners.runtime import Runtime
from normfold.targets import reach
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
    keep_float32: str | Sequence[str]
    float16_io: bool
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
    strict, freeze_weights = options.pop("strict", False), options.pop("freeze_weights", False)
    chosen = Recipe(
        calibrate=calibrate,
        check=check,
        fold_scales=options.pop("fold_scales", False),
        simplify=options.pop("simplify", False),
        precision=options.pop("precision", None),
        keep_float32=listed(options.pop("keep_float32", ())),
        float16_io=options.pop("float16_io", False),
    )
    if strict and not check:
        raise InputError("--strict needs the checks that --no-check skips; give only one of them")
    settings = Settings.of(options)
    with Runtime(settings) as runtime:
        aimed = Recipe.of(*wishes, runtime.installed)
        recipe = replace(chosen, target=aimed.target, opset=aimed.opset, skip=aimed.skip)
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


def _rewrite_and_check(
    source: StoredModel, recipe: Recipe, runtime: Runtime, report: Report
) -> StoredModel:
    runs = recipe.check or recipe.calibrate is not None
    if runs and not judging.has_providers(report, runtime):
        raise ParityError(report)
    if recipe.check or recipe.runs_the_model:
        runtime.settings = require_usable(source, runtime.settings)
    rewritten, before = rewrite(source, recipe, runtime, report), None
    while True:
        outcomes = _check(source, rewritten, recipe, runtime, report)
        hard = next((o.feeds for o in outcomes if o.has(Verdict.DIFFER) and o.feeds), None)
        if hard is None or report.rewrites == before:
            return rewritten.result
        # A rewrite that passed on probes is inaccurate on this input. It alone is given up.
        recipe = replace(recipe, calibrate=None, hard_inputs=[*recipe.hard_inputs, hard])
        before = report.rewrites
        vars(report).update(vars(copy.deepcopy(rewritten.switched)))
        rewritten = rewrite(rewritten.reference, recipe, runtime, report)


def _check(
    source: StoredModel, rewritten: Rewritten, recipe: Recipe, runtime: Runtime, report: Report
) -> list[Outcome]:
    """Returns what the gate found of the exact rewrites."""
    reference, exact, rounded, result, implied, _, driver, _ = rewritten
    if not recipe.check:
        report.explanation = "Not checked, as --no-check was given."
        return []
    found = list(driver.late_checks)
    if error := interface.new_checker_error(source, result):
        detail = f"the result fails onnx's checker, which the input passes: {error}"
        found.append(Comparison("model", "the whole model", "cpu", Verdict.DIFFER, detail=detail))
    # An input that the target does not take may not load on the providers either.
    is_beyond = any(recipe.target.objections(source.traits)) or (
        source.traits.foreign_ops - exact.traits.foreign_ops
    )
    # Each layer that differs was checked as a rewrite.
    outcomes = judging.judge(
        report,
        runtime,
        reference,
        exact,
        implied,
        Rigour(layers=False),
        found=found,
        reference_provider=HOME if is_beyond else None,
    )
    further = []
    # The lossy comparison comes last, so that its figures are those of the report.
    for old, new, rigour in (
        (rounded, result, Rigour(layers=False)),
        (exact, rounded, Rigour(lossy=True)),
    ):
        if new is not old and report.verdict is not Verdict.DIFFER:
            doubt = None if report else report.explanation
            new = wrapping.with_types_of(old, new)
            further += judging.judge(report, runtime, old, new, implied, rigour)
            if doubt and report:
                report.verdict, report.explanation = Verdict.INCONCLUSIVE, doubt
    judging.say_what_stood_in(report, runtime, [result])
    on_cpu = all(providers.of(name).is_plain_cpu for name in runtime.settings.providers)
    if recipe.target.device is not None and on_cpu:
        report.explanation += " No CUDA kernel ran; --provider cuda checks those."
    if any(o.candidate_fails or o.is_noise for o in (*outcomes, *further)):
        raise ParityError(report)
    return outcomes


def rewrite(source: StoredModel, recipe: Recipe, runtime: Runtime, report: Report) -> Rewritten:
    rewritten = pipeline.rewrite(source, recipe, runtime, report)
    report.candidate = reporting.model_info(rewritten.result, on_disk=False, made_from=source)
    _note_reach(source, rewritten, recipe, report)
    return rewritten


def _note_reach(source: StoredModel, rewritten: Rewritten, recipe: Recipe, report: Report) -> None:
    target, result = recipe.target, rewritten.result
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
    if target.own_ops and report.candidate:
        report.candidate.oldest_onnxruntime = reach.release_of(target)
        return
    norms = rewritten.calls, calls.of_norms(rewritten.driver.context.facts)
    before, after = (
        replace(model.traits, calls=[*model.traits.calls, *own])
        for model, own in zip((source, result), norms)
    )
    if sentence := reach.narrowed(before, after):
        report.notes.append(sentence)
