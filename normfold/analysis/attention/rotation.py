"""Recognise x·cos + rotate(x)·sin, by following where each element of the last axis goes."""

from itertools import permutations, product
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from normfold.analysis.attention import views
from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.facts.facts import Facts
from normfold.io.tensors import Array

_LONGEST = 8  # Nodes from x to rotate(x). Exporters write up to six.
_WIDEST = 1024  # No head is larger.


class Rotation(NamedTuple):
    """Element `firsts[i]` is paired with `seconds[i]`. Of the tables nothing is known as yet."""

    x: ir.Value
    cos: ir.Value
    sin: ir.Value
    firsts: range
    seconds: range

    @property
    def is_interleaved(self) -> bool:
        return self.firsts.step == 2


def ending_in(node: ir.Node, facts: Facts) -> Rotation | None:
    if nodes.op(node) != "Add":
        return None
    terms = [value.producer() for value in nodes.operands(node)]
    products = [nodes.operands(term) for term in terms if term and nodes.op(term) == "Mul"]
    for plain, turned in permutations(products, 2):
        for (x, cos), (rotated, sin) in product(permutations(plain), permutations(turned)):
            shape = facts.shape(x) or (1,)
            width = shape[-1]
            if not isinstance(width, int) or width % 2 or not 0 < width <= _WIDEST:
                continue
            found, half = _origins(rotated, x, facts, _LONGEST), width // 2
            for pairs in (
                (range(half), range(half, width)),
                (range(0, width, 2), range(1, width, 2)),
            ):
                firsts, seconds = map(np.array, pairs)
                wanted = np.empty(width, int)
                wanted[firsts], wanted[seconds] = -(seconds + 1), firsts + 1
                if found is not None and np.array_equal(found, wanted):
                    return Rotation(x, cos, sin, *pairs)
    return None


def _origins(value: ir.Value, x: ir.Value, facts: Facts, steps: int) -> Array | None:
    """Along the axes that stand for the last of x: each place in x, from 1, with its sign."""
    *rows, _ = facts.shape(x) or ()
    shape, node = facts.shape(value) or (), value.producer()
    own = dims.static(shape[len(rows) :])
    if own is None or list(shape[: len(rows)]) != rows:
        return None
    if value is x:
        return np.arange(1, own[0] + 1)
    if node is None or not steps or not node.inputs or not nodes.op(node):
        return None
    kind, axis = node.op_type, nodes.attribute(node, "axis", 0)
    read = nodes.operands(node)[: None if kind == "Concat" else 1]
    parts = [_origins(operand, x, facts, steps - 1) for operand in read]
    known = [part for part in parts if part is not None]
    if len(known) < len(parts):
        return None
    first = known[0]
    if kind == "Neg" or (kind == "Mul" and facts.scalar(node.inputs[1]) == -1):
        return -first
    if kind in nodes.RESHAPES:
        return first.reshape(own)
    if cut := views.span(node, facts):
        axis = cut[0]
    axis = axis % (len(rows) + first.ndim or 1) - len(rows)
    if axis < 0:
        return None
    if kind == "Concat":
        return np.concatenate(known, axis)
    if kind == "Split" and all(facts.shape(part) == shape for part in node.outputs):
        return np.split(first, len(node.outputs), axis)[value.index() or 0]
    taken = cut[1] if cut else facts.small(node.inputs[1]) if kind == "Gather" else None
    return None if taken is None else np.asarray(first.take(taken, axis))
