"""The pass that saves the Adds of the biases of an attention's keys and values."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Made, Patch, constant, copy_of, make, outputs_of
from normfold.io.tensors import Array
from normfold.passes.jobs import Context, Job, alone
from normfold.passes.lower import sums

_KEYS, _VALUES = 1, 2  # Inputs of a MultiHeadAttention.
_MAX_WEIGHT = 1 << 26  # Elements of a projection that is read: 8,192 by 8,192.


def drop_biases(context: Context) -> Iterator[Job]:
    """Only of the ops that were just written: they have no cache of their own to give out."""
    written = context.added["attention"]
    for rewrite in (_without_key_bias, _with_value_bias_behind):
        for node in context.walk("Lowering", lambda node: node in written):
            if node.op_type == "MultiHeadAttention":
                yield Job(partial(alone, rewrite(node, context.facts)))


def _unbiased(attention: ir.Node, at: int, facts: Facts) -> tuple[ir.Value, Array] | None:
    x = nodes.operand(attention, at)
    is_own = nodes.sole_reader(x) is attention and attention.inputs.count(x) == 1
    return sums.biased(x, -1, facts) if is_own and facts.rank(x) == 3 else None


def _without_key_bias(attention: ir.Node, facts: Facts) -> Patch | None:
    """q·(k + b) is q·k plus a number for the whole row, which the Softmax does not see."""
    found = _unbiased(attention, _KEYS, facts)
    return None if found is None else Patch(outputs_of(copy_of(attention, {_KEYS: found[0]})))


def _with_value_bias_behind(attention: ir.Node, facts: Facts) -> Patch | None:
    """P·(V + b)·W + c == P·V·W + (b·W + c), since each row of P sums to 1."""
    found, y = _unbiased(attention, _VALUES, facts), attention.outputs[0]
    product = nodes.sole_reader(y)
    if found is None or product is None or nodes.op(product) != "MatMul":
        return None
    add, weight = nodes.sole_reader(product.outputs[0]), facts.small(product.inputs[1], _MAX_WEIGHT)
    later = None if add is None else sums.biased(add.outputs[0], -1, facts)
    dtype = facts.dtype(y)
    if add is None or later is None or weight is None or weight.ndim != 2 or dtype is None:
        return None
    bias = found[1].astype(np.float64) @ weight.astype(np.float64) + later[1]
    if np.abs(bias).max() > np.finfo(dtype.numpy()).max:
        return None
    attended = Made(copy_of(attention, {_VALUES: found[0]}))
    projected = Made(copy_of(product, {0: attended}))
    return Patch({add.outputs[0]: make("Add", projected, constant(bias, dtype))})
