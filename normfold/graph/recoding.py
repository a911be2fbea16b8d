"""A rewrite of many tensors at once, each of which is then held times a factor or in another type.

It says only how each tensor is made and how each is read. Where the two differ, the editor puts a
Mul or a Cast between them, so a node whose own ports agree with each other is always right.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.patch import Constant
from normfold.io.tensors import Tensor


class Form(NamedTuple):
    """A tensor's relation to its old self: times 2**exponent, or rounded to another type."""

    exponent: int = 0
    dtype: ir.DataType | None = None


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

    def __bool__(self) -> bool:
        return bool(self.held or self.tensors or self.copies)

    def factors(self) -> dict[ir.Value, float]:
        return {value: 2.0**form.exponent for value, form in self.held.items() if form.exponent}


def ports(value: ir.Value) -> Iterator[Port]:
    """Where a value's elements are read."""
    yield from ((node, index) for node, index in value.uses() if nodes.reads_data(node, index))
    if (graph := value.graph) is not None and value.is_graph_output():
        yield from ((graph, index) for index, item in enumerate(graph.outputs) if item is value)
