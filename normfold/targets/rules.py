"""Rules about nodes: which ones a runtime does not load, or takes for something else."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

LAYER_NORM, GROUP_NORM, RMS_NORM = "LayerNormalization", "GroupNormalization", "RMSNormalization"

Sizes: TypeAlias = tuple[int | None, ...]
"""A shape, with None for a size that is open."""


class TensorType(NamedTuple):
    """What is known of a tensor. `dtype` is ONNX's name in lower case, such as `float16`."""

    dtype: str = ""
    shape: Sizes | None = None
    is_constant: bool = False


UNKNOWN = TensorType()


@dataclass(frozen=True)
class Call:
    """A node as a target sees it, whether it exists or is only planned. None is an absent slot."""

    op_type: str
    opset: int
    inputs: Sequence[TensorType | None] = (UNKNOWN,) * 3
    outputs: Sequence[TensorType | None] = (UNKNOWN,)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    domain: str = ""


@dataclass(frozen=True)
class Rule:
    """Forbids the calls of an op for which `where` holds, or all of them, from opset `since` on.

    `because` is a sentence without its subject, which is the target. Types and shapes may be
    unknown, and `where` must then be false if it depends on them.
    """

    op_type: str
    because: str
    where: Callable[[Call], bool] | None = None
    since: int = 0
    domain: str = ""

    def forbids(self, call: Call) -> bool:
        is_of_op = (call.domain, call.op_type) == (self.domain, self.op_type)
        return is_of_op and call.opset >= self.since and (self.where is None or self.where(call))


def lacks(*op_types: str) -> tuple[Rule, ...]:
    return tuple(Rule(op_type, f"has no {op_type}") for op_type in op_types)


def new_grid_sample_modes(fault: str) -> tuple[Rule, ...]:
    """From opset 20 on, `bilinear` and `bicubic` are spelled `linear` and `cubic`.

    Only the first can be avoided there, as it is the default.
    """
    return (
        Rule("GridSample", f"{fault} `linear`", lambda call: _mode(call) == "linear"),
        Rule("GridSample", f"{fault} `cubic`", lambda call: "cubic" in _mode(call), since=20),
    )


def _mode(call: Call) -> str:
    return str(call.attributes.get("mode", ""))


def _elements(sizes: Sizes) -> int | None:
    return None if None in sizes else math.prod(size or 0 for size in sizes)


def _broadcasts(layer_norm: Call) -> bool:
    """Whether its scale or bias is known to have more or fewer elements than one of its sets."""
    shape, *others = (tensor.shape for tensor in layer_norm.inputs if tensor)
    count = _elements(shape[layer_norm.attributes.get("axis", -1) :]) if shape else None
    return count is not None and any(own is not None and _elements(own) != count for own in others)


# Several runtimes share these. One that was not seen to take a broadcast scale has that rule.
NO_BROADCAST_SCALE = Rule(
    LAYER_NORM, "may refuse a LayerNormalization whose scale is broadcast", _broadcasts
)
NO_STATISTICS = Rule(
    LAYER_NORM,
    "does not give the statistics of a LayerNormalization",
    lambda call: any(call.outputs[1:]),
)
