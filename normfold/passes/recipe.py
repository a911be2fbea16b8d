"""The options that say how a model is to be rewritten."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from normfold.errors import InputError
from normfold.options import Data, listed, require_choice
from normfold.passes import registry
from normfold.targets.catalog import TARGETS
from normfold.targets.onnxruntime import ONNXRUNTIME
from normfold.targets.target import OLDEST_RUNNABLE_OPSET, Target


@dataclass(frozen=True)
class Recipe:
    """The rewriting options of `optimize`, checked and with the defaults filled in."""

    target: Target = ONNXRUNTIME
    opset: str | int = "auto"
    skip: Sequence[str] = ()
    calibrate: Data | None = None
    check: bool = False

    @classmethod
    def of(cls, target: str, opset: str | int, skip: str | Sequence[str]) -> "Recipe":
        require_choice("target", target, TARGETS)
        rules = [rule.lower() for rule in listed(skip)]
        for rule in rules:
            require_choice("rule", rule, registry.RULES)
        newest = onnx.defs.onnx_opset_version()
        if opset not in ("auto", "keep", *range(OLDEST_RUNNABLE_OPSET, newest + 1)):
            raise InputError(
                f"unknown opset {opset!r}; give auto, keep, or a number from "
                f"{OLDEST_RUNNABLE_OPSET} to {newest}"
            )
        return cls(TARGETS[target], opset, rules)
