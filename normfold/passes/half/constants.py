"""Give each constant the form that its readers want, in the stored tensor wherever that can be."""

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes, recoding
from normfold.graph.facts import constants
from normfold.graph.patch import Constant, constant
from normfold.graph.recoding import PLAIN, Form, Recoding
from normfold.io import tensors
from normfold.io.tensors import Tensor
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.passes.half.flow import Flow


def held_by(value: ir.Value) -> Tensor | None:
    """The tensor of an initializer or a Constant, or the one that a ConstantOfShape repeats."""
    node = value.producer()
    if node is not None and nodes.op(node) == "ConstantOfShape":
        fill: Tensor = nodes.attribute(node, "value") or ir.Tensor(np.zeros(1, np.float32))
        return fill
    return constants.stored(value)


def carried(node: ir.Node) -> int | None:
    """The input that a node passes on, or to which its result is proportional."""
    if nodes.op(node) == "DequantizeLinear":
        return 1
    return 0 if Trait.PICKS | Trait.CAST in table.of(node) and not node.outputs[1:] else None


def root(value: ir.Value, flow: Flow) -> ir.Value | None:
    """The stored floats that a constant is proportional to: a weight, or a quantizer's scale."""
    while value not in flow.dynamic and flow.is_float(value):
        if held_by(value) is not None:
            return value
        if (node := value.producer()) is None or (index := carried(node)) is None:
            break
        value = nodes.operand(node, index)
    return None


def in_form(tensor: Tensor, form: Form) -> Tensor:
    """A large one is not computed until it is saved."""
    dtype, factor = form.dtype or tensor.dtype, 2.0**form.exponent
    if tensor.nbytes >= tensors.LARGE_BYTES:
        factors = [np.full([1] * len(tensor.shape), factor)] if form.exponent else []
        return tensors.ScaledTensor(tensor, factors, dtype)
    # What is beyond the range is a bound that stands for none, and stays the largest number.
    most = float(tensors.limits(dtype).max)
    exact = tensors.read(tensor).astype(np.float64) * factor
    return constant(np.where(np.isfinite(exact), np.clip(exact, -most, most), exact), dtype).tensor


def hold(plan: Recoding, value: ir.Value, form: Form) -> None:
    """Have a tensor made in a form. Its maker's inputs are the caller's business."""
    plan.held[value], node = form, value.producer()
    if (tensor := held_by(value)) is not None:
        plan.tensors[value] = in_form(tensor, form)
    elif node is not None and form.dtype and node.op_type == "Cast":
        plan.attributes[node] = {"to": form.dtype}


def settle(plan: Recoding, flow: Flow) -> None:
    """Add the constants to a plan that has only said how they are read."""
    made = (value for node in reversed(flow.nodes) for value in node.outputs)
    for value in (value for value in (*made, *flow.stored()) if value not in flow.dynamic):
        ports = list(recoding.ports(value))
        forms = {plan.wanted.get(port, PLAIN) for port in ports}
        if forms <= {PLAIN} or (len(forms) == 1 and _takes(plan, value, next(iter(forms)), flow)):
            continue
        readers = [(node, index) for node, index in ports if isinstance(node, ir.Node)]
        if (array := flow.facts.small(value)) is not None:
            tensor = ir.Tensor(array)
            copies = {form: Constant(in_form(tensor, form)) for form in forms - {PLAIN}}
            wishes = ((port, plan.wanted.get(port, PLAIN)) for port in readers)
            plan.copies |= {port: copies[form] for port, form in wishes if form in copies}
            continue
        for node, index in readers:
            if node.op_type.startswith("Gather"):  # Of a tied table, only the rows are bridged.
                plan.wanted.pop((node, index), None)
                plan.held.pop(node.outputs[0], None)


def _takes(plan: Recoding, value: ir.Value, form: Form, flow: Flow) -> bool:
    """Whether the constant can be made in that form, as it then is."""
    node = value.producer()
    if node is not None and held_by(value) is None:
        index = carried(node)
        if index is None or (index and form.dtype) or not flow.is_float(node.inputs[index]):
            return False
        if form.exponent or flow.facts.dtype(nodes.operand(node)) == ir.DataType.FLOAT:
            plan.wanted[node, index] = form
    hold(plan, value, form)
    return True
