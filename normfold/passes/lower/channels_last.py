"""The pass that carries the channels last through whole regions, with Transposes at their edges."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes, recoding
from normfold.graph.facts import constants
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Constant, Patch
from normfold.graph.recoding import PLAIN, Form, Recoding
from normfold.io import tensors
from normfold.ops import onnxruntime, table
from normfold.ops.record import Trait
from normfold.passes.jobs import Context, Job, Proposal
from normfold.passes.lower.biases import CONV_SITES, conv_axes
from normfold.passes.lower.pricing import TRANSPOSE, Pricing

_ORDER = (0, 2, 3, 1)  # Batch, height, width, channels.
_LAST = Form(order=_ORDER)
_ELEMENTWISE = nodes.ARITHMETIC | {"Cast", "Pow", "Max", "Min", "Sum", "PRelu"}
_MAX_CONSTANT = 1 << 22  # Elements of a constant that is added to an image, as positions are.


def carry_channels_last(context: Context) -> Iterator[Job]:
    if "NhwcConv" not in context.target.own_ops:
        return
    plan, pricing = Recoding(), context.shared(Pricing)
    changes = {node: found for node in context.nodes() if (found := _change(node, context))}
    for region in recoding.regions(changes):
        own = Recoding()
        for node in region:
            own.update(changes[node])
        _take_in_transposes(own)
        if _saving(own, pricing) > 0:
            plan.update(own)
    idle = _reorder_transposes(plan)
    yield Job(lambda: Proposal([], recoding=plan) if plan else None)
    patches = [Patch({node.outputs[0]: nodes.operand(node)}) for node in idle]
    yield Job(lambda: Proposal(patches) if patches else None)


def _change(node: ir.Node, context: Context) -> Recoding | None:
    """What it takes for one node to have the channels last; None if it cannot."""
    facts, kind, plan = context.facts, nodes.op(node), Recoding()
    if not node.outputs or not all(_is_image(value, facts) for value in node.outputs):
        return None
    data = [0]
    if kind in _ELEMENTWISE or Trait.UNARY in table.of(node) or kind == "Concat":
        data = list(range(len(node.inputs)))
    if kind == "Conv":
        is_ready = _with_its_weight(node, plan, context)
    elif kind in ("Concat", "Split"):
        plan.attributes[node] = {"axis": _ORDER.index(nodes.attribute(node, "axis", 0) % 4)}
        is_ready = True
    elif kind == "Slice" and (axes := facts.ints(node, "axes", 3)) and facts.opset >= 10:
        index_type = facts.array(nodes.operand(node, 3)).dtype
        plan.copies[node, 3] = _stored(np.array([_ORDER.index(a % 4) for a in axes], index_type))
        is_ready = True
    elif kind == "Resize":
        is_ready = _with_its_sizes(node, plan, facts)
    else:
        is_ready = kind in _ELEMENTWISE or Trait.UNARY in table.of(node)
    if not is_ready or not all(_reads_last(node, index, plan, facts) for index in data):
        return None
    plan.held |= dict.fromkeys(node.outputs, _LAST)
    return plan


def _is_image(value: ir.Value, facts: Facts) -> bool:
    is_float = facts.dtype(value) in tensors.FLOAT_TYPES
    return is_float and facts.rank(value) == len(_ORDER) and facts.is_activation(value)


def _stored(array: tensors.Array) -> Constant:
    return Constant(ir.Tensor(np.ascontiguousarray(array)))


def _reads_last(node: ir.Node, index: int, plan: Recoding, facts: Facts) -> bool:
    value, is_joined = node.inputs[index], node.op_type == "Concat"
    if value is None or (set(facts.shape(value) or (0,)) <= {1} and not is_joined):
        return True
    if facts.shape(value) == ():
        return True
    if _is_image(value, facts):
        plan.wanted[node, index] = _LAST
    elif (array := facts.small(value, _MAX_CONSTANT)) is not None:
        last = array.reshape((1,) * (len(_ORDER) - array.ndim) + array.shape).transpose(_ORDER)
        is_vector = last.size == last.shape[-1] and not is_joined
        plan.copies[node, index] = _stored(last.reshape(-1) if is_vector else last)
    return (node, index) in plan.wanted or (node, index) in plan.copies


def _with_its_weight(conv: ir.Node, plan: Recoding, context: Context) -> bool:
    weight = constants.stored(nodes.operand(conv, 1))
    is_stored = weight is not None and context.facts.is_constant(conv.inputs[1])
    if (
        weight is None
        or not is_stored
        or not context.shared(Pricing).allows("NhwcConv", conv.outputs[0])
    ):
        return False
    plan.copies[conv, 1] = context.shared(_turned_weights).setdefault(
        nodes.operand(conv, 1), _turned(weight)
    )
    # Without it, onnxruntime infers the result's shape as for a weight with the channels first.
    plan.attributes[conv] = {"kernel_shape": list(tensors.dims(weight)[2:])}
    plan.ops[conv] = onnxruntime.DOMAIN, "NhwcConv"
    return True


def _turned_weights(context: Context) -> dict[ir.Value, Constant]:
    """So that Convs which share a weight go on sharing it."""
    return {}


def _turned(weight: tensors.Tensor) -> Constant:
    """It is not computed until it is saved."""

    def computed() -> tensors.Tensor:
        return _stored(tensors.read(weight).transpose(_ORDER)).tensor

    shape = ir.Shape([tensors.dims(weight)[axis] for axis in _ORDER])
    return Constant(ir.LazyTensor(computed, weight.dtype, shape))


def _with_its_sizes(resize: ir.Node, plan: Recoding, facts: Facts) -> bool:
    """Only `nearest`: the other modes can crash with the channels last."""
    is_plain = (
        "axes" not in resize.attributes and nodes.attribute(resize, "mode", "nearest") == "nearest"
    )
    for index, value in list(enumerate(resize.inputs))[1:]:
        numbers = np.empty(0) if value is None else facts.small(value)
        if numbers is None or numbers.size not in (0, len(_ORDER)):
            return False
        if numbers.size:
            plan.copies[resize, index] = _stored(numbers[list(_ORDER)])
    return is_plain


def _take_in_transposes(region: Recoding) -> None:
    """One at an edge takes or gives either layout, for it only needs another order of axes."""
    region.held |= {
        v: _LAST for v in recoding.read_by(region) if nodes.op(v.producer()) == "Transpose"
    }
    readers = (node for value in region.held for node in nodes.readers(value))
    region.wanted |= {(node, 0): _LAST for node in readers if nodes.op(node) == "Transpose"}


def _transposes(plan: Recoding) -> dict[ir.Node, list[int]]:
    """Those that the plan touches, each with its new order."""
    near = (*(value.producer() for value in plan.held), *(node for node, _ in plan.wanted))
    found = {}
    for node in (n for n in near if isinstance(n, ir.Node) and nodes.op(n) == "Transpose"):
        before = plan.wanted.get((node, 0), PLAIN).order or range(len(_ORDER))
        after = plan.held.get(node.outputs[0], PLAIN).order or range(len(_ORDER))
        order = nodes.permutation(node, len(_ORDER))
        found[node] = [before.index(order[axis]) for axis in after]
    return found


def _saving(region: Recoding, pricing: Pricing) -> float:
    moved = partial(pricing.one_pass, form=TRANSPOSE)
    saving = sum(
        moved(n.outputs[0]) for n, order in _transposes(region).items() if order == sorted(order)
    )
    for conv in region.ops:
        has_bias = " with bias" if conv.inputs[2:] else ""
        first, last = (
            pricing.time(CONV_SITES, form + has_bias, conv.outputs[0], *conv_axes(conv, pricing))
            for form in ("Conv", "NhwcConv")
        )
        saving += first - last
    leaving = (v for v in region.held if not region.wanted.keys() >= set(recoding.ports(v)))
    return saving - sum(map(moved, {*leaving, *(recoding.read_by(region) - region.held.keys())}))


def _reorder_transposes(plan: Recoding) -> list[ir.Node]:
    """Returns those that then move nothing."""
    orders: dict[ir.Node, Any] = _transposes(plan)
    plan.attributes |= {node: {"perm": order} for node, order in orders.items()}
    return [node for node, order in orders.items() if order == sorted(order)]
