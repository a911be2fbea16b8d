"""Channel dropout and stochastic depth: a random mask, and a division that makes up for it."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Patch
from normfold.io import tensors
from normfold.remarks import Reason, Refusal

SOURCES = frozenset({"RandomUniform", "RandomUniformLike", "Bernoulli"})
_CARRIERS = nodes.LAYOUT_OPS | nodes.CASTS | {"Expand"}
_OPERATORS: dict[str, Callable[[float, float], float]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda a, b: a / b if b else math.nan,
}
_REACH = 8  # Casts, reshapes and scalings between a random op and its use.
Plan: TypeAlias = Callable[[], Patch]
"""Makes the patch for one use of a mask, or refuses."""


class _Mask(NamedTuple):
    """A tensor whose elements are `hit` with some chance, and `miss` otherwise."""

    value: ir.Value
    chance: float
    hit: float = 1
    miss: float = 0


def plans(source: ir.Node, facts: Facts) -> list[Plan]:
    """x · mask / keep == x on average, and exactly in eval mode. Other uses of chance stay."""
    mask = _mask(source, facts)
    return [] if mask is None else list(_uses(mask, facts, _REACH))


def _mask(source: ir.Node, facts: Facts) -> _Mask | None:
    """The tensor of zeros and ones that a random op is turned into."""
    value = source.outputs[0]
    if source.op_type == "Bernoulli":
        keep = _uniform(nodes.operand(source), facts)
        return None if keep is None else _Mask(value, keep)
    if (nodes.attribute(source, "low", 0), nodes.attribute(source, "high", 1)) != (0, 1):
        return None
    while (node := nodes.sole_reader(value)) is not None and nodes.op(node) in _CARRIERS:
        value = node.outputs[0]
    if node is None or len(node.inputs) != 2:
        return None
    side = node.inputs.index(value)
    level, kind = _uniform(nodes.operand(node, 1 - side), facts), nodes.op(node)
    if level is None or not 0 < level < 1:
        return None
    if kind.startswith(("Less", "Greater")):
        is_true_below = kind.startswith("Less") == (side == 0)
        return _Mask(node.outputs[0], level if is_true_below else 1 - level)
    step = nodes.sole_reader(node.outputs[0])
    if step is None or (kind, nodes.op(step)) not in (("Add", "Floor"), ("Sub", "Ceil")):
        return None
    return _Mask(step.outputs[0], level if kind == "Add" or side else 1 - level)


def _uniform(value: ir.Value, facts: Facts, reach: int = _REACH) -> float | None:
    """The one number that fills a tensor, even if its shape is known only at run time."""
    if (array := facts.unexpanded(value, 1 << 24)) is not None:
        return float(array.flat[0]) if array.size and (array == array.flat[0]).all() else None
    if (node := value.producer()) is None or not reach:
        return None
    if nodes.op(node) in _CARRIERS:
        return _uniform(nodes.operand(node), facts, reach - 1)
    if nodes.op(node) not in _OPERATORS:
        return None
    a, b = (_uniform(item, facts, reach // 2) for item in nodes.operands(node))
    if node.op_type == "Mul" and 0 in (a, b):
        return 0
    return None if a is None or b is None else _OPERATORS[node.op_type](a, b)


def _factor(node: ir.Node | None, facts: Facts) -> tuple[ir.Value, float] | None:
    """The input and the factor of a multiplication or a division by one number."""
    if node is None or nodes.op(node) not in ("Mul", "Div"):
        return None
    first, second = nodes.operands(node)
    if number := facts.scalar(second):
        return first, number if node.op_type == "Mul" else 1 / number
    number = facts.scalar(first)
    return (second, number) if number and node.op_type == "Mul" else None


def _uses(mask: _Mask, facts: Facts, reach: int) -> Iterator[Plan]:
    if not reach:
        return
    for node in nodes.readers(mask.value):
        kind, output, side = nodes.op(node), node.outputs[0], node.inputs.index(mask.value)
        if levels := _levels(node, mask, facts):
            yield from _uses(_Mask(output, mask.chance, *levels), facts, reach - 1)
        elif kind == "Mul" and node.inputs.count(mask.value) == 1 and 0 in (mask.hit, mask.miss):
            mean = mask.chance * mask.hit + (1 - mask.chance) * mask.miss
            yield partial(_cancel, nodes.operand(node, 1 - side), output, mean, facts)
        elif kind == "Where" and not side:
            true = mask.chance if mask.hit else 1 - mask.chance
            for kept, chance in ((1, true), (2, 1 - true)):
                if _uniform(nodes.operand(node, 3 - kept), facts) == 0:
                    yield partial(_cancel, nodes.operand(node, kept), output, chance, facts)


def _levels(node: ir.Node, mask: _Mask, facts: Facts) -> list[float]:
    """What a node makes of the mask's two numbers, if its output is such a mask again."""
    kind, own = nodes.op(node), (mask.hit, mask.miss)
    if kind in _CARRIERS and node.inputs[0] is mask.value:
        is_bool = facts.dtype(node.outputs[0]) == ir.DataType.BOOL
        return [float(level != 0) if is_bool else level for level in own]
    if kind == "Not":
        return [0 if level else 1 for level in own]
    others = [_uniform(item, facts) for item in nodes.operands(node) if item is not mask.value]
    numbers = [number for number in others if number is not None]
    if kind == "Where" and node.inputs[0] is mask.value and len(numbers) == 2:
        return [numbers[0] if level else numbers[1] for level in own]
    if kind in _OPERATORS and len(numbers) == 1:
        order = 1 if node.inputs[0] is mask.value else -1
        return [_OPERATORS[kind](*(level, numbers[0])[::order]) for level in own]
    return []


def _cancel(x: ir.Value, masked: ir.Value, mean: float, facts: Facts) -> Patch:
    """Find the division by the keep rate: it is on the mask, on x, or on their product."""
    candidates = [(x, masked, mean)]
    if before := _factor(x.producer(), facts):
        candidates.append((before[0], masked, mean * before[1]))
    reader = nodes.sole_reader(masked)
    if reader is not None and (after := _factor(reader, facts)):
        candidates.append((x, reader.outputs[0], mean * after[1]))
    is_half = facts.dtype(masked) in tensors.HALF_TYPES
    for original, result, total in candidates:
        cancels = math.isclose(total, 1, rel_tol=8e-3 if is_half else 1e-5)
        if cancels and _has_same_shape(original, result, facts):
            return Patch({result: original})
    raise Refusal(
        Reason.KEEP_RATE_UNKNOWN,
        "no division makes up for its random mask, so the file does not say what eval mode does",
        "call module.eval() before exporting",
    )


def _has_same_shape(x: ir.Value, result: ir.Value, facts: Facts) -> bool:
    """False where the mask is seen to be larger than x, which no dropout's is."""
    before, after = facts.shape(x), facts.shape(result)
    if before is None or after is None:
        return True
    return len(before) == len(after) and all(a != 1 or b == 1 for a, b in zip(before, after))
