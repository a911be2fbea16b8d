"""Channel dropout and stochastic depth: a random mask, and a division that makes up for it."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from normfold.graph import nodes, tensors
from normfold.graph.facts import Facts
from normfold.graph.patch import Patch
from normfold.remarks import Reason, Refusal
from normfold.rules import catalog

SOURCES = frozenset({"RandomUniform", "RandomUniformLike", "Bernoulli"})
_CARRIERS = nodes.LAYOUT_OPS | nodes.CASTS | {"Expand"}
_REACH = 8


def remove(source: ir.Node, facts: Facts) -> list[Patch]:
    """x · mask / keep == x on average, and exactly in eval mode. Other uses of chance stay."""
    if (found := _mask(source, facts)) is None:
        return []
    return list(_uses(*found, facts, _REACH))


def _mask(source: ir.Node, facts: Facts) -> tuple[ir.Value, float] | None:
    """The tensor of zeros and ones that a random op is turned into, and its mean."""
    value = source.outputs[0]
    if source.op_type == "Bernoulli":
        keep = _uniform(nodes.operand(source), facts)
        return None if keep is None else (value, keep)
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
        return node.outputs[0], level if kind.startswith("Less") == (side == 0) else 1 - level
    floor = nodes.sole_reader(node.outputs[0])
    return (
        (floor.outputs[0], level) if floor and (kind, nodes.op(floor)) == ("Add", "Floor") else None
    )


def _uniform(value: ir.Value, facts: Facts) -> float | None:
    """The one number that fills a tensor, even if its shape is known only at run time."""
    while (node := value.producer()) is not None and not facts.is_constant(value):
        if nodes.op(node) == "ConstantOfShape":
            fill = nodes.attribute(node, "value")
            return 0.0 if fill is None else float(tensors.read(fill).flat[0])
        if nodes.op(node) not in _CARRIERS:
            return None
        value = nodes.operand(node)
    array = facts.small(value, 1 << 24)
    is_uniform = array is not None and array.size and (array == array.flat[0]).all()
    return float(array.flat[0]) if array is not None and is_uniform else None


def _factor(node: ir.Node | None, facts: Facts) -> tuple[ir.Value, float] | None:
    """The input and the factor of a multiplication or a division by one number."""
    kind = nodes.op(node)
    for side in (1, 0) if kind == "Mul" else (1,) if kind == "Div" else ():
        assert node is not None
        if number := facts.scalar(node.inputs[side]):
            return nodes.operand(node, 1 - side), number if kind == "Mul" else 1 / number
    return None


def _uses(mask: ir.Value, mean: float, facts: Facts, reach: int) -> Iterator[Patch]:
    for node in nodes.readers(mask) if reach else ():
        kind, output = nodes.op(node), node.outputs[0]
        if kind in _CARRIERS and node.inputs[0] is mask:
            yield from _uses(output, mean, facts, reach - 1)
        elif kind == "Not":
            yield from _uses(output, 1 - mean, facts, reach - 1)
        elif scaling := _factor(node, facts):
            yield from _uses(output, mean * scaling[1], facts, reach - 1)
        elif kind == "Mul" and node.inputs.count(mask) == 1:
            yield _cancel(nodes.operand(node, 1 - node.inputs.index(mask)), output, mean, facts)
        elif kind == "Where" and node.inputs[0] is mask:
            for kept, chance in ((1, mean), (2, 1 - mean)):
                if _uniform(nodes.operand(node, 3 - kept), facts) == 0:
                    yield _cancel(nodes.operand(node, kept), output, chance, facts)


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
            return Patch(catalog.DROPOUT, {result: original})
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
