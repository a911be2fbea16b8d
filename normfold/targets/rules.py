"""Rules about nodes: which ones a runtime does not load, or takes for something else."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

LAYER_NORM, GROUP_NORM, RMS_NORM = "LayerNormalization", "GroupNormalization", "RMSNormalization"
INSTANCE_NORM = "InstanceNormalization"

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


def only_ranks(op_type: str, least: int, most: int | None = None) -> Rule:
    def has_another(call: Call) -> bool:
        shape = (call.inputs[0] or UNKNOWN).shape
        return shape is not None and not least <= len(shape) <= (most or len(shape))

    ranks = f"{least} or more" if most is None else f"{least} to {most}" if least < most else least
    return Rule(op_type, f"takes {op_type} only on {ranks} axes", has_another)


def only_the_last_axis(*op_types: str) -> tuple[Rule, ...]:
    def has_more(call: Call) -> bool:
        axis, shape = call.attributes.get("axis", -1), (call.inputs[0] or UNKNOWN).shape
        return axis < -1 or (shape is not None and 0 <= axis < len(shape) - 1)

    return tuple(Rule(op, f"takes {op} only over one axis", has_more) for op in op_types)


def only_stored_parameters(*op_types: str) -> tuple[Rule, ...]:
    def has_computed(call: Call) -> bool:
        return any(t and t.shape is not None and not t.is_constant for t in call.inputs[1:])

    return tuple(Rule(op, f"takes {op} only with a stored scale", has_computed) for op in op_types)


def no_float16(*op_types: str) -> tuple[Rule, ...]:
    return tuple(Rule(op, f"has no {op} in float16", is_half) for op in op_types)


def is_half(call: Call) -> bool:
    return (call.inputs[0] or UNKNOWN).dtype == "float16"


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
NEEDS_BIAS = Rule(
    LAYER_NORM, "needs a bias for a LayerNormalization", lambda call: not any(call.inputs[2:])
)
NO_STATISTICS = Rule(
    LAYER_NORM,
    "does not give the statistics of a LayerNormalization",
    lambda call: any(call.outputs[1:]),
)
