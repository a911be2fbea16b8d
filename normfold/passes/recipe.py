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
    keep_float32: Sequence[str] = ()
    float16_io: bool = False
    hard_inputs: Sequence[Feeds] = ()  # An earlier result failed on these; each rewrite must not.

    def __post_init__(self) -> None:
        if self.precision is not None:
            require_choice("precision", self.precision, ("float16-safe", "float16"))
        if refusal := self.target.refused_precisions.get(self.precision or ""):
            raise InputError(refusal)
        if (self.keep_float32 or self.float16_io) and not self.converts:
            flag = "--float16-io" if self.float16_io else "--keep-float32"
            raise InputError(f"{flag} says how to convert; give --precision float16 with it")

    @property
    def converts(self) -> bool:
        return self.precision == "float16"

    @property
    def runs_the_model(self) -> bool:
        """Even without the checks."""
        return self.calibrate is not None or self.precision is not None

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
