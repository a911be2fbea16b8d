"""Cancel two Transposes that have only elementwise ops between them."""

from collections.abc import Container, Iterator
from functools import partial

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Constant, Made, Operand, Patch, copy_of
from normfold.passes.jobs import Context, Job, alone

_ELEMENTWISE = nodes.UNARY_OPS | nodes.ARITHMETIC | {"Cast", "Pow", "Max", "Min", "PRelu"}
_MAX_NODES = 24  # Between the two Transposes; a spelled-out activation has about ten.


def cancel_transposes(context: Context) -> Iterator[Job]:
    fresh = {node for node in context.added["fuse"] if node.op_type == "Transpose"}
    for node in context.walk("Fusing", lambda node: bool(fresh) and node.op_type == "Transpose"):
        yield Job(partial(alone, cancel(node, fresh, context.facts)))


def cancel(last: ir.Node, fresh: Container[ir.Node], facts: Facts) -> Patch | None:
    """Transpose⁻¹(f(Transpose(x), …)) == f(x, …), where one of the Transposes is `fresh`."""
    rank = facts.rank(last.outputs[0])
    if nodes.op(last) != "Transpose" or rank is None:
        return None
    order = nodes.permutation(last, rank)
    moved: dict[ir.Value, Operand] = {}
    inside: list[ir.Node] = []
    firsts: list[ir.Node] = []

    def untransposed(value: ir.Value) -> Operand | None:
        node = value.producer()
        if value in moved:
            return moved[value]
        if (array := facts.small(value)) is not None and array.ndim <= rank:
            padded = array.reshape((1,) * (rank - array.ndim) + array.shape)
            return value if array.size == 1 else Constant(ir.Tensor(padded.transpose(order).copy()))
        if node is None or facts.rank(value) != rank or node.graph is not last.graph:
            return None
        if nodes.op(node) == "Transpose":
            own = nodes.permutation(node, rank)
            firsts.append(node)
            return node.inputs[0] if [own[axis] for axis in order] == sorted(order) else None
        if nodes.op(node) not in _ELEMENTWISE or len(inside) > _MAX_NODES:
            return None
        inside.append(node)
        inputs = {i: untransposed(item) for i, item in enumerate(node.inputs) if item is not None}
        if any(item is None for item in inputs.values()):
            return None
        step = copy_of(node, inputs)
        step.twin = None  # Its shape is not the original's.
        moved[value] = Made(step)
        return moved[value]

    result = untransposed(nodes.operand(last))
    if result is None or not any(node in fresh for node in (last, *firsts)):
        return None
    for value in moved:
        if value.is_graph_output() or not set(nodes.readers(value)) <= {last, *inside}:
            return None
    return Patch({last.outputs[0]: result})
