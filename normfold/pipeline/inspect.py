"""List a model's norms, and what `optimize` would do with each."""

from collections.abc import Sequence
from typing import Literal

from normfold.graph.load import ModelLike, load
from normfold.options import Settings
from normfold.pipeline import describe
from normfold.pipeline.optimize import Recipe, rewrite
from normfold.progress import Progress, silent
from normfold.records import Report
from normfold.verify.runtime import Runtime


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
    report = describe.new_report("inspect", source, settings)
    with Runtime(settings) as runtime:
        rewrite(source, recipe, runtime, report)
    return report
