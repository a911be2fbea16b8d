"""The pass that saves the Adds of the biases of an attention's keys and values."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from normfold.analysis.attention.sizes import Sizes
from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Made, Patch, Probing, constant, copy_of, make, outputs_of
from normfold.io.tensors import Array
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.passes.jobs import Context, Job, alone
from normfold.passes.lower import attention_masks, attention_roles, sums

_KEYS, _VALUES = 1, 2  # Inputs of both fused ops.
_MAX_WEIGHT = 1 << 26  # Elements of a projection that is read: 8,192 by 8,192.


def drop_biases(context: Context) -> Iterator[Job]:
    """Only of the ops that were just written, and not of one that gives out a cache."""
    written = context.added["attention"]
    for rewrite in (_without_key_bias, _with_value_bias_behind):
        for node in context.walk("Lowering", lambda node: node in written):
            if Trait.ATTENTION in table.of(node) and not node.outputs[1:]:
                patch = rewrite(node, context.facts)
                probed = patch and replace(patch, probing=_fitting(node, context.facts))
                yield Job(partial(alone, probed))


def _fitting(attention: ir.Node, facts: Facts) -> Probing:
    """Sizes for the check: those of the values, with as many queries as keys."""
    q, k, v, *bias = (facts.shape(value) or () for value in nodes.operands(attention))
    heads, shared = (nodes.attribute(attention, n, 1) for n in ("q_num_heads", "kv_num_heads"))
    wide = *v[:2], dims.product((v[2], heads // shared))
    pairs = [*zip(q, wide), *zip(k, v), *(zip(bias[0], (v[0], 1, v[1], v[1])) if bias else ())]
    sizes = Sizes(facts)
    for pair in pairs:
        sizes.tie(*pair)
    return Probing({dim: (size,) for dim, size in sizes.ties()})


def _unbiased(attention: ir.Node, at: int, facts: Facts) -> tuple[ir.Value, Array] | None:
    x = nodes.operand(attention, at)
    is_own = nodes.sole_reader(x) is attention and attention.inputs.count(x) == 1
    return sums.biased(x, -1, facts) if is_own and facts.rank(x) == 3 else None


def _without_key_bias(attention: ir.Node, facts: Facts) -> Patch | None:
    """q·(k + b) is q·k plus a number for the whole row, which the Softmax does not see."""
    found = None if "softcap" in attention.attributes else _unbiased(attention, _KEYS, facts)
    return None if found is None else Patch(outputs_of(copy_of(attention, {_KEYS: found[0]})))


def _with_value_bias_behind(attention: ir.Node, facts: Facts) -> Patch | None:
    """P·(V + b)·W + c == P·V·W + (b·W + c), since each row of P sums to 1."""
    found, y = _unbiased(attention, _VALUES, facts), attention.outputs[0]
    product = nodes.sole_reader(y)
    if found is None or product is None or nodes.op(product) != "MatMul":
        return None
    # Without the bias, only a layer is sure to show onnx the width of the values.
    if nodes.op(found[0].producer()) != "MatMul" or _may_give_zeros(attention, facts):
        return None
    add, weight = nodes.sole_reader(product.outputs[0]), facts.small(product.inputs[1], _MAX_WEIGHT)
    later = None if add is None else sums.biased(add.outputs[0], -1, facts)
    dtype = facts.dtype(y)
    if add is None or later is None or weight is None or weight.ndim != 2 or dtype is None:
        return None
    # Neighbouring heads may share their values.
    heads = found[1].reshape(nodes.attribute(attention, "kv_num_heads", 1), -1)
    repeated = heads.repeat(len(weight) // heads.size, 0).reshape(-1)
    bias = repeated.astype(np.float64) @ weight.astype(np.float64) + later[1]
    if np.abs(bias).max() > np.finfo(dtype.numpy()).max:
        return None
    attended = Made(copy_of(attention, {_VALUES: found[0]}))
    projected = Made(copy_of(product, {0: attended}))
    return Patch({add.outputs[0]: make("Add", projected, constant(bias, dtype))})


def _may_give_zeros(attention: ir.Node, facts: Facts) -> bool:
    """With no keys, or in the standard op for a row of −∞, the weights do not sum to 1."""
    queries, keys = ((facts.shape(x) or ())[-2:] for x in nodes.operands(attention)[:2])
    if not (queries and keys and attention_roles.has_keys(keys[0], queries[0])):
        return True
    bias = nodes.optional_operand(attention, 3) if nodes.op(attention) else None
    return bias is not None and attention_masks.may_be_infinite(bias, facts)
