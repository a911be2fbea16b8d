"""Ops that act only beyond some number, so that two models can differ in one and rarely show it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import onnx
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.dataflow import Dataflow
from normfold.io import protos, tensors
from normfold.io.stored_model import StoredModel

_ON_VALUES = nodes.COMPARISONS | {"Min", "Max", "Clip", "Mod", "ThresholdedRelu", "Shrink"}
_ON_COUNTS = frozenset({"Div", "Sub", "BitwiseAnd"})  # With integers, only a changed number counts.
_SMALL_COUNT = 8  # Every input passes these.
_ON_SIZES = frozenset({"Slice", "Trilu", "TopK"})
_VALUE_ATTRIBUTES = ("min", "max", "alpha", "lambd")
_SIZE_ATTRIBUTES = ("starts", "ends", "k", "local_window_size", "max_sequence_length")
_USUAL_AXIS = {"Slice": 0, "Gather": 0, "Trilu": -1, "TopK": -1, "Resize": -1}
_TABLE = " from a table"
# The largest count that each narrow type holds along with all smaller ones.
_LAST_EXACT: dict[int, int] = {
    ir.DataType.INT8: 127,
    ir.DataType.UINT8: 255,
    ir.DataType.BFLOAT16: 256,
    ir.DataType.FLOAT16: 2048,
    ir.DataType.INT16: 32767,
}
_OUT_OF_REACH = 2**20  # Beyond this a bound stands for "none", as the end of a Slice does.
_MAX_NUMBERS = 4  # In one constant; a longer one is no threshold.


@dataclass(frozen=True)
class Threshold:
    """The op's result depends on whether `operand`, or else its size, passes `limit`."""

    is_old: bool
    op_type: str
    place: str
    operand: str
    limit: float
    axes: tuple[int, ...]  # Those whose size counts; none, if the values do.
    is_inner: bool = False  # In an If or a Loop; `operand` is then only what that reads first.
    other: float | None = None  # The limit of the same op in the other model.

    @property
    def is_on_size(self) -> bool:
        return bool(self.axes)

    def describe(self) -> str:
        own, other = ("reference", "candidate") if self.is_old else ("candidate", "reference")
        instead = "none" if self.other is None else f"{self.other:g}"
        op = f"{self.op_type} '{self.place}'"
        return f"the {own}'s {op} has {self.limit:g} where the {other} has {instead}"


def differing(
    old: Dataflow,
    old_nodes: Iterable[int],
    new: Dataflow,
    new_nodes: Iterable[int],
    digits: int = 7,
) -> list[Threshold]:
    """Those that only one side has, to so many digits. The candidate's come first."""

    def key(item: Threshold) -> tuple[str, str]:
        is_count = item.limit.is_integer()
        return item.op_type, f"{item.limit:.{7 if is_count else digits}g}"

    sides = [*_in(new, new_nodes, is_old=False)], [*_in(old, old_nodes, is_old=True)]
    counts = [Counter(map(key, side)) for side in sides]
    spare = counts[0] - counts[1], counts[1] - counts[0]
    lone = [[item for item in side if key(item) in own] for side, own in zip(sides, spare)]
    found = [
        replace(item, other=_counterpart(item, others))
        for own, others in (lone, lone[::-1])
        for item in own
    ]
    return list(filter(_matters, found))


def _counterpart(item: Threshold, others: list[Threshold]) -> float | None:
    alike = (o for o in others if (o.op_type, o.is_on_size) == (item.op_type, item.is_on_size))
    return next((other.limit for other in alike), None)


def _matters(item: Threshold) -> bool:
    if item.op_type.endswith(_TABLE):  # Only where the candidate's ends before the reference's.
        return not item.is_old and (item.other or 0) > item.limit
    return item.op_type not in _ON_COUNTS or item.other is not None


def _in(flow: Dataflow, indices: Iterable[int], *, is_old: bool) -> Iterator[Threshold]:
    for index in indices:
        node = flow.nodes[index]
        operands = [name for name in flow.reads[index] if name in flow.dynamic]
        if not operands:
            continue
        for body in protos.subgraphs(node):
            inner = _inside(body, flow)
            for item in _in(inner, range(len(inner.nodes)), is_old=is_old):
                yield replace(item, operand=operands[-1], is_inner=True)
        if (length := _table_length(node, flow)) is not None:
            yield Threshold(is_old, node.op_type + _TABLE, node.output[0], operands[-1], length, ())
        if node.op_type == "NonMaxSuppression":
            yield from _of_suppression(node, flow, is_old=is_old)
        for limit, is_on_size in _limits(node, flow):
            # Sizes of 0 and 1 are in every Slice, and every input passes them.
            if abs(limit) < _OUT_OF_REACH and (not is_on_size or abs(limit) > 1):
                axes = _axes(node, flow) if is_on_size else ()
                yield Threshold(is_old, node.op_type, node.output[0], operands[0], limit, axes)


def _of_suppression(node: onnx.NodeProto, flow: Dataflow, *, is_old: bool) -> Iterator[Threshold]:
    """Its count and its overlap act only among many boxes, and its least score on the scores."""
    boxes, scores, *limits = node.input
    for name, operand, axes in zip(limits, (boxes, boxes, scores), ((1,), (1,), ())):
        for limit in numbers(name, flow):
            if abs(limit) < _OUT_OF_REACH and operand in flow.dynamic:
                yield Threshold(is_old, node.op_type, node.output[0], operand, limit, axes)


def _inside(body: onnx.GraphProto, outer: Dataflow) -> Dataflow:
    """A body as a model, with the constants that it takes from around it."""
    model = onnx.ModelProto(graph=body, opset_import=outer.model.proto.opset_import)
    read = {name for node in body.node for name in protos.reads(node)}
    for name in sorted(read - outer.dynamic):
        if (stored := outer.stored(name)) is not None:
            model.graph.initializer.append(stored)
            model.graph.initializer[-1].name = name
    fed = (read & outer.dynamic).union(info.name for info in body.input)
    return Dataflow(StoredModel(model, outer.model.weights), fed)


def _table_length(node: onnx.NodeProto, flow: Dataflow) -> float | None:
    """Of a stored table from which the node picks at run time."""
    table = flow.stored(node.input[0]) if node.op_type in ("Gather", "Slice") else None
    if table is None or node.input[0] in flow.dynamic:
        return None
    axis = _axes(node, flow)[0]
    return float(table.dims[axis]) if -len(table.dims) <= axis < len(table.dims) else None


def _holds_counts(name: str, flow: Dataflow) -> bool:
    """Whether a tensor is made of sizes and integer inputs alone, with no weights."""
    indices, starts = flow.behind([name], ())
    types = {i.name: i.type.tensor_type.elem_type for i in flow.model.proto.graph.input}
    is_of_floats = any(types.get(start, 1) in tensors.FLOAT_TYPES for start in starts)
    is_looked_up = any(_table_length(flow.nodes[index], flow) for index in indices)
    return name not in flow.varying or not (is_of_floats or is_looked_up)


def _axes(node: onnx.NodeProto, flow: Dataflow) -> tuple[int, ...]:
    given = [n for a in node.attribute if a.name in ("axis", "axes") for n in a.ints or [a.i]]
    if node.op_type == "Slice":
        given = given or [int(n) for name in node.input[3:4] for n in numbers(name, flow)]
    # The tokens of a fused attention come second.
    return tuple(given) or (_USUAL_AXIS.get(node.op_type, 1),)


def _limits(node: onnx.NodeProto, flow: Dataflow) -> Iterator[tuple[float, bool]]:
    on_values, on_sizes = node.op_type in _ON_VALUES, node.op_type in _ON_SIZES
    for attribute in node.attribute:
        if node.op_type == "Cast" and attribute.name == "to" and attribute.i in _LAST_EXACT:
            yield from [(float(_LAST_EXACT[attribute.i]), False)] * _holds_counts(
                node.input[0], flow
            )
        elif attribute.name in _SIZE_ATTRIBUTES:
            yield from ((float(number), True) for number in attribute.ints or [attribute.i])
        elif on_values and attribute.name in _VALUE_ATTRIBUTES:
            yield attribute.f, False
        elif attribute.name == "antialias" and attribute.i:  # It acts only on what is made smaller.
            sizes = (number for name in node.input[3:] for number in numbers(name, flow)[-1:])
            yield from ((number, True) for number in sizes)
    if node.op_type in _ON_COUNTS and (stored := flow.stored(node.input[1])) is not None:
        is_count = stored.data_type in (ir.DataType.INT32, ir.DataType.INT64)
        counts = numbers(node.input[1], flow) if is_count else ()
        yield from ((count, False) for count in counts if count > _SMALL_COUNT)
    # A Slice's axes and steps are no limits.
    for name in node.input if on_values else node.input[1:3] if on_sizes else ():
        yield from ((number, on_sizes) for number in numbers(name, flow))


def numbers(name: str, flow: Dataflow) -> list[float]:
    """Of a small constant, also behind the ops that exporters put around one."""
    while name in flow.position and name not in flow.dynamic:
        node = flow.nodes[flow.position[name]]
        if node.op_type == "Constant" and (held := node.attribute[0]).name != "value":
            return [*map(float, [*held.ints, *held.floats] or [held.i or held.f])][:_MAX_NUMBERS]
        if node.op_type not in nodes.LAYOUT_OPS | nodes.CASTS:
            break
        name = node.input[0]
    stored = None if name in flow.dynamic else flow.stored(name)
    if stored is None or math.prod(stored.dims) > _MAX_NUMBERS or stored.data_type == stored.STRING:
        return []
    return [float(number) for number in tensors.read(flow.model.tensor(stored)).real.flat]
