"""A rewrite of many tensors at once, each then held in another `Form`.

It says only how each tensor is made and how each is read. Where the two differ, the editor puts a
Mul, a Cast, a Transpose or a Sub between them, so a node whose own ports agree is always right.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.patch import Constant
from normfold.io.tensors import Tensor

Size = TypeVar("Size")


class Form(NamedTuple):
    """A tensor's relation to its old self: times 2**exponent, rounded to a type, or transposed."""

    exponent: int = 0
    dtype: ir.DataType | None = None
    order: tuple[int, ...] = ()
    # Or less its mean along this axis, counted from the end. No reader can have it back.
    centred: int = 0

    @property
    def keeps_values(self) -> bool:
        """But for rounding."""
        return not (self.exponent or self.order or self.centred)

    def arranged(self, sizes: Sequence[Size]) -> tuple[Size, ...]:
        return tuple(sizes[axis] for axis in self.order or range(len(sizes)))


PLAIN = Form()

Port: TypeAlias = tuple[ir.Node | ir.Graph, int]
"""An input of a node, or an output of a graph."""


@dataclass
class Recoding:
    """What is not listed stays plain."""

    held: dict[ir.Value, Form] = field(default_factory=dict)
    wanted: dict[Port, Form] = field(default_factory=dict)
    # The new numbers of an initializer, a Constant or a ConstantOfShape.
    tensors: dict[ir.Value, Tensor] = field(default_factory=dict)
    # What an input of a node reads in the place of what it had.
    copies: dict[tuple[ir.Node, int], Constant] = field(default_factory=dict)
    attributes: dict[ir.Node, dict[str, Any]] = field(default_factory=dict)
    ops: dict[ir.Node, tuple[str, str]] = field(default_factory=dict)  # New domains and op types.

    def __bool__(self) -> bool:
        return bool(self.held or self.tensors or self.copies)

    def update(self, other: "Recoding") -> None:
        for name, entries in vars(other).items():
            getattr(self, name).update(entries)

    def changed(self) -> dict[ir.Value, Form]:
        """The tensors that have other values than before, and so get other names."""
        return {value: form for value, form in self.held.items() if not form.keeps_values}


def ports(value: ir.Value) -> Iterator[Port]:
    """Where a value's elements are read."""
    yield from ((node, index) for node, index in value.uses() if nodes.reads_data(node, index))
    if (graph := value.graph) is not None and value.is_graph_output():
        yield from ((graph, index) for index, item in enumerate(graph.outputs) if item is value)


def read_by(plan: Recoding) -> set[ir.Value]:
    """The values that some node wants in another form."""
    return {nodes.operand(node, index) for node, index in plan.wanted if isinstance(node, ir.Node)}


def regions(changes: Mapping[ir.Node, Recoding]) -> Iterator[list[ir.Node]]:
    """Nodes that hand changed tensors to each other, or read the same one."""
    seen: set[ir.Node] = set()
    for start in (node for node in changes if node not in seen):
        seen.add(start)
        region = [start]
        for node in region:
            read = (nodes.operand(node, index) for _, index in changes[node].wanted)
            for value in (*read, *changes[node].held):
                for near in (value.producer(), *nodes.readers(value)):
                    if near is not None and near in changes and near not in seen:
                        seen.add(near)
                        region.append(near)
        yield region
