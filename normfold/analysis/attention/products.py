"""A MatMul or an Einsum, as a label for each axis of its operands and its result."""

from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from normfold.analysis.attention.sizes import Sizes
from normfold.analysis.layout import Axis, Factor, Layout
from normfold.graph import nodes
from normfold.graph.facts.dims import Dim
from normfold.remarks import Reason, Refusal

Labels: TypeAlias = tuple[str, ...]


def is_product(node: ir.Node) -> bool:
    return nodes.op(node) in ("MatMul", "Einsum") and len(node.inputs) == 2


@dataclass(frozen=True)
class Product:
    """Both fields are for the two operands and then the result."""

    values: tuple[ir.Value, ...]
    labels: tuple[Labels, ...]

    @classmethod
    def of(cls, node: ir.Node, sizes: Sizes) -> "Product":
        """Also ties the sizes that have one label."""
        values = (*nodes.operands(node), node.outputs[0])
        equation = nodes.attribute(node, "equation", "...mk,...kn->...mn")
        terms = equation.replace(" ", "").replace("->", ",").split(",")
        shapes = [sizes.shape(value) for value in values]
        labels = tuple(_labels(term, len(shape)) for term, shape in zip(terms, shapes))
        is_plain = len(labels) == 3 and all(
            len(set(own)) == len(own) == len(shape) for own, shape in zip(labels, shapes)
        )
        if not is_plain or (set(labels[0]) ^ set(labels[1])) - set(labels[2]):
            raise Refusal(Reason.SHAPE_UNKNOWN, f"'{nodes.place(node)}' is no product of matrices")
        known: dict[str, Dim] = {}
        for own, shape in zip(labels, shapes):
            for label, dim in zip(own, shape):
                if dim != 1:
                    sizes.tie(dim, known.setdefault(label, dim))
        return cls(values, labels)

    def layouts(self, sizes: Sizes, given: tuple[int, Layout] | None = None) -> list[Layout]:
        """Of all three. That of one operand may be `given`, with its position."""
        axes: dict[str, Axis] = {}
        if given is not None:
            axes = {label: axis for label, axis in zip(self.labels[given[0]], given[1]) if axis}
        return [
            tuple(
                () if dim == 1 else axes.setdefault(label, (Factor(dim),))
                for label, dim in zip(labels, sizes.shape(value))
            )
            for value, labels in zip(self.values, self.labels)
        ]


def _labels(term: str, rank: int) -> Labels:
    """The axes of an ellipsis are numbered from the last, as they are broadcast."""
    before, dots, after = term.partition("...")
    count = rank - len(before) - len(after) if dots else 0
    return (*before, *map(str, range(count, 0, -1)), *after)
