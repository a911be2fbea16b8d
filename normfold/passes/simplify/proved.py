"""Store what normfold's facts prove and onnxscript's folder cannot see, or would have to load."""

from functools import partial

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.editable_model import EditableModel
from normfold.graph.facts import constants, dims
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Constant, Patch, copy_of, ints, outputs_of
from normfold.io import tensors


def store(model: EditableModel) -> None:
    # From the end, so that of a chain only the last result is stored.
    for node in reversed(list(nodes.walk(model.model.graph))):
        if node.graph is None or not node.outputs or not nodes.is_used(node.outputs[0]):
            continue
        patches = (
            rule(node, model.facts) for rule in (_fixed_size, _fixed_shape, _turned, _unpadded)
        )
        if patch := next(filter(None, patches), None):
            model.editor.apply(patch)


def _fixed_size(node: ir.Node, facts: Facts) -> Patch | None:
    """A size that is read from a shape, of which other sizes may be open."""
    value = node.outputs[0]
    if value not in facts.sizes or not facts.is_constant(value):
        return None
    return Patch({value: Constant(ir.Tensor(facts.array(value)))})


def _fixed_shape(node: ir.Node, facts: Facts) -> Patch | None:
    """A Reshape's computed sizes, where each is fixed or the input's own, but for one at most."""
    if nodes.op(node) != "Reshape" or nodes.optional_operand(node, 1) not in facts.sizes:
        return None
    wanted, old = facts.sizes[nodes.operand(node, 1)], facts.shape(nodes.operand(node)) or ()
    if facts.is_constant(node.inputs[1]) or wanted.ndim != 1 or None in list(wanted):
        return None
    sizes = [
        size if isinstance(size, int) else 0 if (size,) == old[axis : axis + 1] else -1
        for axis, size in enumerate(wanted)
    ]
    if any(isinstance(size, int) and not size for size in wanted) or sizes.count(-1) > 1:
        return None
    # A new -1 is ambiguous beside an empty axis. It must also follow from the input's sizes,
    # or the norm passes would no longer know what this Reshape tells them.
    is_new = -1 in sizes and -1 not in list(wanted)
    if is_new and (0 in sizes or dims.product(wanted) != dims.product(old)):
        return None
    return Patch(outputs_of(copy_of(node, {1: ints(sizes)}, allowzero=None)))


def _unpadded(node: ir.Node, facts: Facts) -> Patch | None:
    """A Pad by nothing, as of windows that fit the image. A runtime would copy its input."""
    amounts = facts.ints(node, "pads", 1) if nodes.op(node) == "Pad" else None
    return Patch({node.outputs[0]: nodes.operand(node)}) if amounts and not any(amounts) else None


def _turned(node: ir.Node, facts: Facts) -> Patch | None:
    """A weight's Transpose, which is computed only when the file is written."""
    if nodes.op(node) != "Transpose" or not facts.is_constant(source := nodes.operand(node)):
        return None
    weight, shape = constants.stored(source), dims.static(facts.shape(node.outputs[0]))
    if weight is None or shape is None or weight.nbytes < tensors.LARGE_BYTES:
        return None
    if nodes.sole_reader(source) is not node or weight.dtype.bitwidth < 8:
        return None
    compute = partial(_transposed, weight, nodes.permutation(node, len(shape)))
    return Patch({node.outputs[0]: Constant(ir.LazyTensor(compute, weight.dtype, ir.Shape(shape)))})


def _transposed(weight: tensors.Tensor, order: list[int]) -> tensors.Tensor:
    return ir.Tensor(np.ascontiguousarray(tensors.read(weight).transpose(order)), weight.dtype)
