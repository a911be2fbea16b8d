"""The options that say how a model is to be rewritten."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx

from normfold.errors import InputError
from normfold.options import Data, Feeds, listed, require_choice
from normfold.passes import registry
from normfold.targets import catalog, onnxruntime
from normfold.targets.target import OLDEST_RUNNABLE_OPSET, Target


@dataclass(frozen=True)
class Recipe:
    """The rewriting options of `optimize`, checked and with the defaults filled in."""

    target: Target = onnxruntime.NEWEST
    opset: str | int = "auto"
    skip: Sequence[str] = ()
    calibrate: Data | None = None
    check: bool = False
    fold_scales: bool = False
    simplify: bool = False
    precision: str | None = None
    hard_inputs: Sequence[Feeds] = ()  # An earlier result failed on these; each rewrite must not.

    @classmethod
    def of(
        cls,
        target: str | Sequence[str],
        opset: str | int,
        skip: str | Sequence[str],
        installed: Callable[[str], str | None],
    ) -> "Recipe":
        resolved = catalog.resolve(listed(target) or ["onnxruntime"], installed)
        rules = [rule.lower() for rule in listed(skip)]
        for rule in rules:
            require_choice("rule", rule, registry.RULES)
        newest = onnx.defs.onnx_opset_version()
        if opset not in ("auto", "keep", *range(OLDEST_RUNNABLE_OPSET, newest + 1)):
            raise InputError(
                f"unknown opset {opset!r}; give auto, keep, or a number from "
                f"{OLDEST_RUNNABLE_OPSET} to {newest}"
            )
        if isinstance(opset, int) and not resolved.allows(opset):
            raise InputError(
                f"{resolved.name} loads no opset above {resolved.max_opset}; give a lower --opset"
            )
        return cls(resolved, opset, rules)
