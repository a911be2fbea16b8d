"""The pass that writes Gelu and SiLU as one op each, however they are spelled.

All that is computed from one tensor and from scalars is a function of one number. So it is
evaluated on some numbers, and compared with the functions that the target has kernels for.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Patch, make_own
from normfold.io import tensors
from normfold.io.tensors import Array
from normfold.passes.jobs import Context, Job, alone
from normfold.passes.lower.pricing import Pricing

_NUMBERS = np.linspace(-6, 6, 48)
_STEPS = 4  # Of its type, by which a spelling's rounded constants may move the result.
_MAX_NODES = 12  # Gelu by a Tanh takes nine.
_erf = np.vectorize(math.erf)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Neg": np.negative,
    "Erf": _erf,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
_CURVES = ("Erf", "Tanh", "Sigmoid")


def fuse_activations(context: Context) -> Iterator[Job]:
    if not context.target.own_ops:
        return
    kinds = (*_CURVES, "Gelu", "Swish")
    for node in context.walk("Fusing", lambda node: nodes.op(node) in kinds):
        yield Job(partial(alone, _fused(node, context)))


def _fused(node: ir.Node, context: Context) -> Patch | None:
    facts, x = context.facts, nodes.operand(node)
    if node.op_type in _CURVES:
        found = next(_spelled(node, facts), None)
    elif node.op_type == "Swish":
        found = x, node.outputs[0], "QuickGelu", {"alpha": nodes.attribute(node, "alpha", 1.0)}
    else:
        is_exact = nodes.attribute(node, "approximate", "none") == "none"
        found = x, node.outputs[0], "Gelu" if is_exact else "FastGelu", {}
    if found is None or not facts.is_activation(x):
        return None
    x, y, op_type, attributes = found
    patch = Patch({y: make_own(op_type, x, **attributes)})
    is_worth_it = context.costs.saving(patch) >= 0
    return patch if is_worth_it and context.shared(Pricing).allows(op_type, x) else None


def _spelled(
    curve: ir.Node, facts: Facts
) -> Iterator[tuple[ir.Value, ir.Value, str, dict[str, Any]]]:
    """The input, the result, and the op that computes it."""
    for x in _sources(nodes.operand(curve), facts):
        known = _evaluated(x, facts)
        if curve.outputs[0] not in known or (dtype := facts.dtype(x)) not in tensors.FLOAT_TYPES:
            continue
        assert dtype is not None
        op_type, attributes, wanted = _candidate(curve.op_type, known[nodes.operand(curve)])
        room = _STEPS * float(tensors.limits(dtype).eps)
        for y, values in known.items():
            if facts.shape(y) == facts.shape(x) and np.allclose(values, wanted, room, room):
                yield x, y, op_type, attributes


def _candidate(curve: str, argument: Array) -> tuple[str, dict[str, Any], Array]:
    x = _NUMBERS
    if curve == "Erf":
        return "Gelu", {}, x / 2 * (1 + _erf(x / math.sqrt(2)))
    if curve == "Tanh":
        return "FastGelu", {}, x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    alpha = float(argument[-1] / x[-1])
    with np.errstate(over="ignore"):
        return "QuickGelu", {"alpha": alpha}, x / (1 + np.exp(-alpha * x))


def _sources(value: ir.Value, facts: Facts) -> list[ir.Value]:
    """The tensors that it may be a function of, the nearest first."""
    found = [value]
    for current in found:
        node = current.producer()
        if node is not None and nodes.op(node) in _FUNCTIONS and len(found) < _MAX_NODES:
            read = dict.fromkeys(filter(facts.is_activation, nodes.operands(node)))
            found += (item for item in read if item not in found)
    return found


def _evaluated(x: ir.Value, facts: Facts) -> dict[ir.Value, Array]:
    known, pending = {x: _NUMBERS}, [x]
    for value in pending:
        for node in nodes.readers(value):
            read = [known[v] if v in known else facts.scalar(v) for v in nodes.operands(node)]
            is_ready = nodes.op(node) in _FUNCTIONS and all(item is not None for item in read)
            if is_ready and node.outputs[0] not in known and len(known) <= _MAX_NODES:
                with np.errstate(all="ignore"):
                    known[node.outputs[0]] = _FUNCTIONS[node.op_type](*read)
                pending.append(node.outputs[0])
    return known
