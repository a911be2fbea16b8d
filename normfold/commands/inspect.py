"""List a model's norms, and what `optimize` would do with each."""

from collections.abc import Sequence
from typing import Literal

from normfold.commands import reporting
from normfold.commands.optimize import rewrite
from normfold.io.load import ModelLike, load
from normfold.options import Settings
from normfold.passes.recipe import Recipe
from normfold.progress import Progress, silent
from normfold.records import Report
from normfold.runners.onnxruntime.session import Runtime


def inspect(
    model: ModelLike,
    *,
    target: str = "onnxruntime",
    opset: Literal["auto", "keep"] | int = "auto",
    skip: str | Sequence[str] = (),
    progress: Progress = silent,
) -> Report:
    """A dry run of `optimize`, without its numeric checks. The norms are in `report.sites`."""
    recipe, settings = Recipe.of(target, opset, skip), Settings.of({"progress": progress})
    source = load(model)
    report = reporting.new_report("inspect", source, settings)
    with Runtime(settings) as runtime:
        rewrite(source, recipe, runtime, report)
    return report
