"""Ops that act only beyond some number, so that two models can differ in one and rarely show it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import onnx
import onnx_ir as ir

from normfold.graph.dataflow import Dataflow
from normfold.io import protos, tensors
from normfold.io.tensors import MASKED
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.verify import limits
from normfold.verify.pair.side import Segment, Stretch

_ON_COUNTS = table.standard_ops(Trait.COUNT_THRESHOLD)
_VALUE_ATTRIBUTES = ("min", "max", "alpha", "lambd")
_SIZE_ATTRIBUTES = ("starts", "ends", "k", "local_window_size", "max_sequence_length")
_COUNTS = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)  # Narrower ones are signals.
_TABLE = " from a table"
# The largest count that each narrow type holds along with all smaller ones.
_LAST_EXACT: dict[int, float] = {
    ir.DataType.INT8: 127.0,
    ir.DataType.UINT8: 255.0,
    ir.DataType.BFLOAT16: 256.0,
    ir.DataType.FLOAT16: 2048.0,
    ir.DataType.INT16: 32767.0,
}


@dataclass(frozen=True)
class Threshold:
    """The op's result depends on whether `operand`, or else its size, passes `limit`."""

    is_old: bool
    op_type: str
    place: str
    operand: str
    limit: float
    axes: tuple[int, ...] = ()  # Those whose size counts; none, if the values do.
    is_inner: bool = False  # In an If or a Loop; `operand` is then only what that reads first.
    other: float | None = None  # The limit of the same op in the other model.
    half: int | None = None  # The half-precision type into which it puts counts.

    @property
    def is_on_size(self) -> bool:
        return bool(self.axes)

    @property
    def goal(self) -> float:
        """What an input must take the operand, or its size, past."""
        if self.op_type == "NonMaxSuppression" and self.is_on_size:
            return max(limits.SMALL_COUNT * self.limit, limits.BOXES)
        return abs(self.limit) if self.is_on_size else self.limit

    def describe(self) -> str:
        own, other = ("reference", "candidate") if self.is_old else ("candidate", "reference")
        if self.other == self.limit:
            return f"where {self.op_type} '{self.place}' meets {self.limit:g}"
        instead = "none" if self.other is None else f"{self.other:g}"
        op = f"{self.op_type} '{self.place}'"
        return f"the {own}'s {op} has {self.limit:g} where the {other} has {instead}"


def differing(segment: Segment) -> list[Threshold]:
    """Those that only one side has. The candidate's come first.

    Half precision keeps two digits of one, and converters put a mask's fill where it fits.
    """

    def key(item: Threshold) -> tuple[str, str]:
        digits = 2 if segment.is_lossy and not item.limit.is_integer() else 7
        return item.op_type, f"{item.limit:.{digits}g}"

    def counted(own: Stretch) -> Iterator[Threshold]:
        for item in among(own.side, own.indices, is_old=own is segment.old):
            is_fill = segment.is_lossy and abs(item.limit) >= MASKED and not item.is_on_size
            if not is_fill or _holds_counts(item.operand, own.side):
                yield item

    def lone(own: list[Threshold], others: list[Threshold]) -> list[Threshold]:
        spare = Counter(map(key, own)) - Counter(map(key, others))
        return [item for item in own if key(item) in spare]

    old, new = list(counted(segment.old)), list(counted(segment.new))
    old, new = lone(old, new), lone(new, old)
    found = [*(_beside(item, old) for item in new), *(_beside(item, new) for item in old)]
    return list(filter(_matters, found))


def _beside(item: Threshold, others: list[Threshold]) -> Threshold:
    alike = (o for o in others if (o.op_type, o.is_on_size) == (item.op_type, item.is_on_size))
    return replace(item, other=next((other.limit for other in alike), None))


def _matters(item: Threshold) -> bool:
    if item.op_type.endswith(_TABLE):  # Only where the candidate's ends before the reference's.
        return not item.is_old and (item.other or 0) > item.limit
    return item.op_type not in _ON_COUNTS or item.other is not None


def among(flow: Dataflow, indices: Iterable[int], *, is_old: bool) -> Iterator[Threshold]:
    for index in indices:
        node = flow.nodes[index]
        operands = [name for name in flow.reads[index] if name in flow.dynamic]
        if not operands:
            continue
        own = partial(Threshold, is_old, node.op_type, node.output[0])
        for inner in map(flow.inside, protos.subgraphs(node)):
            for item in among(inner, range(len(inner.nodes)), is_old=is_old):
                yield replace(item, operand=operands[-1], is_inner=True)
        if (length := _table_length(node, flow)) is not None:
            yield replace(own(operands[-1], length), op_type=node.op_type + _TABLE)
        for name in table.tables_of(node) if table.of(node).tables else ():
            for rows in flow.table_dims(name)[:1]:  # It reads as many as there are positions.
                yield replace(own(operands[0], float(rows), (1,)), op_type=node.op_type + _TABLE)
        to = next((a.i for a in node.attribute if a.name == "to"), None)
        if node.op_type == "Cast" and to in _LAST_EXACT and _holds_counts(operands[0], flow):
            yield own(operands[0], _LAST_EXACT[to], half=to if to in tensors.HALF_TYPES else None)
        if node.op_type == "NonMaxSuppression":
            # Its count and its overlap act only among many boxes, its least score on the scores.
            boxes, scores, *given = node.input
            for name, operand, axes in zip(given, (boxes, boxes, scores), ((1,), (1,), ())):
                for limit in flow.numbers(name):
                    if abs(limit) < limits.OUT_OF_REACH and operand in flow.dynamic:
                        yield own(operand, limit, axes)
        for limit, is_on_size in _limits(node, flow):
            # Sizes of 0 and 1 are in every Slice, and every input passes them.
            if abs(limit) < limits.OUT_OF_REACH and (not is_on_size or abs(limit) > 1):
                yield own(operands[0], limit, _axes(node, flow) if is_on_size else ())


def _table_length(node: onnx.NodeProto, flow: Dataflow) -> float | None:
    """Of a stored table from which the node picks at run time."""
    stored = flow.stored(node.input[0]) if node.op_type in ("Gather", "Slice") else None
    if stored is None or node.input[0] in flow.dynamic:
        return None
    axis = _axes(node, flow)[0]
    return float(stored.dims[axis]) if -len(stored.dims) <= axis < len(stored.dims) else None


def _holds_counts(name: str, flow: Dataflow) -> bool:
    """Whether a tensor is made of sizes and integer inputs alone, with no weights."""
    types = {i.name: i.type.tensor_type.elem_type for i in flow.model.proto.graph.input}

    def is_count(source: str) -> bool:
        node = flow.maker(source)
        is_weighted = _table_length(node, flow) or Trait.LINEAR in table.of(node)
        return not is_weighted if node.op_type else types.get(source) in _COUNTS

    if types.keys().isdisjoint(flow.reached([name], _is_unbounded, backward=True)):
        return False  # It is made of sines or the like, which do not grow with a count.
    sources = flow.reached([name], lambda _, read: read in flow.varying, backward=True)
    return name not in flow.varying or all(map(is_count, sources))


def _is_unbounded(node: onnx.NodeProto, _: str) -> bool:
    bounds = table.of(node).bounds
    return bounds is None or math.inf in bounds


def _axes(node: onnx.NodeProto, flow: Dataflow) -> tuple[int, ...]:
    given = [n for a in node.attribute if a.name in ("axis", "axes") for n in a.ints or [a.i]]
    if node.op_type == "Slice":
        given = given or [int(n) for name in node.input[3:4] for n in flow.numbers(name)]
    return tuple(given) or (table.of(node).size_axis,)


def _limits(node: onnx.NodeProto, flow: Dataflow) -> Iterator[tuple[float, bool]]:
    op = table.of(node)
    on_values, on_sizes = Trait.VALUE_THRESHOLD in op, Trait.SIZE_THRESHOLD in op
    for attribute in node.attribute:
        if attribute.name in _SIZE_ATTRIBUTES:
            yield from ((float(number), True) for number in attribute.ints or [attribute.i])
        elif on_values and attribute.name in _VALUE_ATTRIBUTES:
            yield attribute.f, False
        elif attribute.name == "antialias" and attribute.i:  # It acts only on what is made smaller.
            sizes = (number for name in node.input[3:] for number in flow.numbers(name)[-1:])
            yield from ((number, True) for number in sizes)
    if Trait.COUNT_THRESHOLD in op and (stored := flow.stored(node.input[1])) is not None:
        is_count = stored.data_type in (ir.DataType.INT32, ir.DataType.INT64)
        counts = flow.numbers(node.input[1]) if is_count else ()
        yield from ((count, False) for count in counts if count > limits.SMALL_COUNT)
    # A Slice's axes and steps are no limits.
    for name in node.input if on_values else node.input[1:3] if on_sizes else ():
        yield from ((number, on_sizes) for number in flow.numbers(name))
