"""List a model's norms, and what `optimize` would do with each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from normfold.commands import float16, reporting
from normfold.commands.optimize import rewrite
from normfold.inputs.generate import require_usable
from normfold.io.load import ModelLike, load
from normfold.options import Data, PathLike, Settings
from normfold.passes.recipe import Recipe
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
        given, fused, *_ = rewrite(source, recipe, runtime, report)
        float16.describe(given, fused, runtime, report)
    return report
