"""Take a sum apart into its activations and its bias, for an op that adds them by itself."""

from typing import NamedTuple

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Constant
from normfold.io.tensors import Array
from normfold.passes import weights


class Sum(NamedTuple):
    """`x` has the shape of the whole, and `other` is broadcast to it. Each part took one Add."""

    x: ir.Value
    other: ir.Value | None
    bias: Array | None  # With one number for each place along an axis.


def biased(value: ir.Value, axis: int, facts: Facts) -> tuple[ir.Value, Array] | None:
    """x and b, if the value is x + b with a constant b that varies only along that axis."""
    node, shape = value.producer(), facts.shape(value)
    if node is None or nodes.op(node) != "Add" or not shape:
        return None
    for x, addend in (nodes.operands(node), nodes.operands(node)[::-1]):
        array = facts.small(addend)
        if array is not None and facts.is_activation(x) and facts.shape(x) == shape:
            padded = (1,) * (len(shape) - array.ndim) + array.shape
            if array.size == padded[axis] == shape[axis]:
                return x, array.reshape(-1)
    return None


def parts(value: ir.Value, axis: int, facts: Facts) -> Sum:
    """Of x + other + bias in any order. Only the whole may have further readers."""
    x, bias = biased(value, axis, facts) or (value, None)
    node = x.producer()
    is_own = x is value or nodes.sole_reader(x) is not None
    if node is None or nodes.op(node) != "Add" or not is_own:
        return Sum(x, None, bias)
    terms = nodes.operands(node)
    if not all(map(facts.is_activation, terms)):
        return Sum(x, None, bias)
    for at, term in enumerate(terms):
        if (
            bias is None
            and nodes.sole_reader(term) is node
            and (found := biased(term, axis, facts))
        ):
            terms[at], bias = found
    whole = [term for term in terms if facts.have_one_shape(term, value)]
    if not whole:
        return Sum(x, None, None if x is value else bias)
    return Sum(whole[0], terms[1 - terms.index(whole[0])], bias)


def per_channel(values: Array, like: ir.Value, facts: Facts) -> Constant:
    """To go with a tensor that has its channels first."""
    dtype, rank = facts.dtype(like), facts.rank(like)
    assert dtype is not None and rank is not None
    return weights.rounded(values.reshape(-1, *[1] * (rank - 2)), dtype)
