"""List a model's norms, and what `optimize` would do with each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from normfold.commands import reporting
from normfold.commands.optimize import rewrite
from normfold.graph.editable_model import EditableModel
from normfold.inputs.generate import require_usable
from normfold.io.load import ModelLike, load
from normfold.options import Data, PathLike, Settings
from normfold.passes.driver import Driver
from normfold.passes.half import risks
from normfold.passes.half.ranges import Unmeasured, measured
from normfold.passes.recipe import Recipe
from normfold.passes.registry import FOR_FLOAT16
from normfold.progress import Progress, silent
from normfold.records import Report
from normfold.runners.runtime import Runtime


def inspect(
    model: ModelLike,
    *,
    target: str | Sequence[str] = "onnxruntime",
    opset: Literal["auto", "keep"] | int = "auto",
    skip: str | Sequence[str] = (),
    fold_scales: bool = False,
    freeze_weights: bool = False,
    simplify: bool = False,
    inputs: Data | None = None,
    python: PathLike | None = None,
    progress: Progress = silent,
) -> Report:
    """A dry run of `optimize`, without its numeric checks. The norms are in `report.sites`."""
    with Runtime(
        Settings.of({"progress": progress, "python": python, "inputs": inputs})
    ) as runtime:
        recipe = replace(
            Recipe.of(target, opset, skip, runtime.installed),
            fold_scales=fold_scales,
            simplify=simplify,
        )
        source = load(model).frozen() if freeze_weights else load(model)
        report = reporting.new_report("inspect", source, runtime.settings)
        runtime.settings = require_usable(source, runtime.settings)
        model = rewrite(source, recipe, runtime, report).driver.context.model
        anywhere = replace(recipe.target, refused_precisions={})
        _describe_float16(
            model, replace(recipe, target=anywhere, precision="float16"), runtime, report
        )
    return report


def _describe_float16(
    model: EditableModel, recipe: Recipe, runtime: Runtime, report: Report
) -> None:
    """Whether the model is safe as it is, and what --precision would do."""
    if model.model.functions:
        model = EditableModel(model.snapshot())
    trial = Report(report.command, report.reference)
    driver = Driver(model, recipe, runtime, trial)
    try:
        driver.run(FOR_FLOAT16)
    except Unmeasured as error:
        report.notes.append(
            f"Whether it is safe in float16 is not known: {error.cause}; try --inputs."
        )
        return
    report.float16 = trial.float16
    report.notes.append(f"{risks.verdict(report)} {driver.context.shared(measured).basis}")
