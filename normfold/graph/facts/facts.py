"""What is provably true of each value: its type, its shape, and whether it is a constant.

Shapes are derived from the model's inputs and weights. Those stored in the file are often stale,
and two inputs that share a dimension name need not agree, so neither is trusted.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import constants, dims
from normfold.graph.facts.dims import Dim, Shape
from normfold.io import tensors
from normfold.io.tensors import Array, Tensor
from normfold.remarks import Reason, Refusal

MAX_ENTRIES = 32  # Of a list of sizes; no tensor has more axes.
SLICE_END = 2**31 - 1  # Exporters write this, or more, for "to the end".
_CACHED_ELEMENTS = 1 << 14  # Biases and scales are kept in memory, and weights are not.


class Facts:
    """The answers, for one model. `derive.py` fills them in, and the editor keeps them current."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.dtypes: dict[ir.Value, ir.DataType | None] = {}
        self.shapes: dict[ir.Value, Shape | None] = {}
        self.constants: set[ir.Value] = set()
        # Values computed from shapes alone, as object arrays of Dim; None for an unknown entry.
        self.sizes: dict[ir.Value, Array] = {}
        # The size that a symbol must have for the model to make sense, where an op implies one.
        self.implied: dict[Dim, int] = {}
        self.required: dict[Dim, int] = {}  # Those that a weight dictates; a broadcast only hints.
        self.grown: dict[Dim, tuple[Dim, int]] = {}  # A length that is another plus a number.
        self.kept: dict[Dim, Dim] = {}  # A length that a Conv has kept, by the one before.
        self._nonzero: set[int] = set()  # Symbols that never stand for 0.
        self._broadcasts: dict[frozenset[Dim], Dim] = {}
        self._members: dict[Dim, frozenset[Dim]] = {}
        self._slices: dict[tuple[Dim, int, int, int], Dim] = {}
        self._arrays: dict[ir.Value, Array] = {}
        self._replaced: dict[ir.Value, ir.Value] = {}

    @property
    def opset(self) -> int:
        return self.model.opset_imports.get("", 0)

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        return self.dtypes.get(value)

    def shape(self, value: ir.Value) -> Shape | None:
        return self.shapes.get(value)

    def rank(self, value: ir.Value) -> int | None:
        shape = self.shapes.get(value)
        return None if shape is None else len(shape)

    def is_constant(self, value: ir.Value | None) -> bool:
        return value in self.constants

    def is_activation(self, value: ir.Value) -> bool:
        return value not in self.constants and value not in self.sizes

    def may_be_zero(self, dim: Dim) -> bool:
        return dim == 0 or not self._nonzero.issuperset(dims.parts(dim).symbols)

    def have_one_shape(self, first: ir.Value, second: ir.Value) -> bool:
        """Also if a Conv with just enough padding lies between them."""
        a, b = self.shape(first), self.shape(second)
        if a is None or b is None:
            return False
        return list(map(self._earliest, a)) == list(map(self._earliest, b))

    def _earliest(self, dim: Dim) -> Dim:
        if dim in self.kept or dim not in self._members:
            return self.kept.get(dim, dim)
        first, *others = set(map(self._earliest, self._members[dim]))
        self.kept[dim] = dim if others else first
        return self.kept[dim]

    def learn_kept(self, new: Dim, old: Dim) -> None:
        if not isinstance(new, int):
            self.kept[new] = self._earliest(old)

    def current(self, value: ir.Value) -> ir.Value:
        """The value that edits have put in this one's place."""
        while value in self._replaced:
            value = self._replaced[value]
        return value

    def tensor(self, value: ir.Value) -> Tensor:
        """A constant's tensor, unread if it is stored as it is."""
        self.require_constant(value)
        value = nodes.origin(value, {"Identity"})
        return constants.stored(value) or ir.Tensor(self.array(value))

    def array(self, value: ir.Value) -> Array:
        """A constant's elements. Refuses if it is none, or cannot be computed within the limits."""
        if (known := self._arrays.get(value)) is not None:
            return known
        self.require_constant(value)
        computed: dict[ir.Value, Array] = {}
        pending = [value]
        while pending:
            wanted, node = pending[-1], pending[-1].producer()
            if wanted in computed:
                pending.pop()
            elif wanted in self._arrays:
                computed[wanted] = self._arrays[wanted]
            elif (tensor := constants.stored(wanted)) is not None:
                computed[wanted] = tensors.read(tensor)
            elif node is None:
                raise AssertionError("a constant is stored or has a producer")
            elif missing := [v for v in nodes.data_operands(node) if v not in computed]:
                pending += missing
            else:
                typed = self.dtype(node.outputs[0]), self.shape(node.outputs[0])
                results = constants.evaluate(node, computed, typed, self.opset)
                computed.update(zip(node.outputs, results))
        self._arrays.update((v, a) for v, a in computed.items() if a.size <= _CACHED_ELEMENTS)
        return computed[value]

    def require_constant(self, value: ir.Value) -> None:
        if value.is_graph_input():
            raise Refusal(
                Reason.WEIGHT_IS_INPUT,
                f"callers can supply '{value.name}' at run time",
                "--freeze-weights makes it a constant" if value.is_initializer() else "",
            )
        if value not in self.constants:
            raise Refusal(Reason.WEIGHT_IS_COMPUTED, f"'{value.name}' is computed at run time")

    def small(self, value: ir.Value | None, limit: int = _CACHED_ELEMENTS) -> Array | None:
        """The elements of a constant that is cheap to look at, else None."""
        shape = dims.static(self.shapes.get(value)) if value in self.constants else None
        if value is None or shape is None or math.prod(shape) > limit:
            return None
        try:
            return self.array(value)
        except Refusal:
            return None

    def unexpanded(self, value: ir.Value, limit: int = _CACHED_ELEMENTS) -> Array | None:
        """`small`, or the numbers that a constant of a run-time shape repeats."""
        node = value.producer()
        if node is None or value in self.constants:
            return self.small(value, limit)
        if nodes.op(node) == "ConstantOfShape":
            fill = nodes.attribute(node, "value")
            array = np.zeros(()) if fill is None else tensors.read(fill)
            return array.reshape(()) if array.size == 1 else None
        repeated = self.small(node.inputs[0], limit) if nodes.op(node) == "Expand" else None
        shape = self.shapes.get(value)
        if repeated is None or shape is None or not repeated.size or repeated.ndim > len(shape):
            return None
        return repeated

    def scalar(self, value: ir.Value | None) -> float | None:
        array = self.small(value, 1)
        return float(array.item()) if array is not None and array.size else None

    def ints(self, node: ir.Node, name: str, index: int) -> Sequence[int] | None:
        """A list that is an attribute in old opsets and an input in new ones.

        Empty if it is absent, and None if it is known only at run time.
        """
        if (value := nodes.optional_operand(node, index)) is None:
            return tuple(nodes.attribute(node, name, ()))
        array = self.small(value)
        return array.reshape(-1).tolist() if array is not None and array.dtype.kind == "i" else None

    def pads_with_zeros(self, pad: ir.Node) -> bool:
        fill = nodes.optional_operand(pad, 2)
        value = nodes.attribute(pad, "value", 0) if fill is None else self.scalar(fill)
        return bool(nodes.attribute(pad, "mode", "constant") == "constant" and value == 0)

    def clip_bounds(self, clip: ir.Node) -> list[float | None]:
        """The lower and the upper bound; None for one that is known only at run time."""
        return [
            nodes.attribute(clip, name, default)
            if (value := nodes.optional_operand(clip, index)) is None
            else self.scalar(value)
            for index, name, default in ((1, "min", -math.inf), (2, "max", math.inf))
        ]

    def entries(self, value: ir.Value | None) -> Array | None:
        """A short list of sizes, constant or taken from shapes, as an object array."""
        if value in self.sizes:
            return self.sizes[value]
        array = self.small(value, MAX_ENTRIES)
        if array is None or array.dtype.kind not in "iubf":
            return None
        if array.dtype.kind == "f" and not (np.isfinite(array) & (array == array.round())).all():
            return None
        return np.array([int(item) for item in array.flat], object).reshape(array.shape)

    def broadcast(self, first: Dim, second: Dim) -> Dim:
        if first == second or second == 1:
            return first
        if first == 1:
            return second
        if isinstance(first, int) and isinstance(second, int):
            raise ValueError("the shapes do not broadcast")
        if isinstance(first, int) or isinstance(second, int):
            known, unknown = (first, second) if isinstance(first, int) else (second, first)
            self.imply(unknown, known)
            return known
        members = frozenset[Dim]().union(*(self._members.get(d, {d}) for d in (first, second)))
        if len(members) > 8:  # Keeps a long chain of residuals linear in time.
            members = frozenset({first, second})
        if members not in self._broadcasts:
            self._broadcasts[members] = dims.fresh()
            self._members[self._broadcasts[members]] = members
            if not any(map(self.may_be_zero, members)):
                self.learn_nonzero(self._broadcasts[members])
        return self._broadcasts[members]

    def sliced(self, dim: Dim, span: slice) -> Dim:
        """The length of a slice. Equal slices of equal lengths get the same symbol."""
        is_an_end = (span.start, span.stop) == (0, 1) or (
            span.start == -1 and span.stop >= SLICE_END
        )
        if is_an_end and span.step == 1 and not self.may_be_zero(dim):
            return 1
        return self._slices.setdefault((dim, span.start, span.stop, span.step), dims.fresh())

    def imply(self, dim: Dim, size: Dim) -> None:
        while isinstance(size, int) and not isinstance(dim, int) and dim not in self.implied:
            self.implied[dim] = size
            if dim in self.grown and size > self.grown[dim][1]:
                dim, added = self.grown[dim]
                size -= added

    def require(self, dim: Dim, size: Dim) -> None:
        self.imply(dim, size)
        if not isinstance(dim, int) and isinstance(size, int):
            self.required.setdefault(dim, size)

    def learn_initializer(self, value: ir.Value) -> None:
        assert value.const_value is not None
        self.dtypes[value] = value.const_value.dtype
        self.shapes[value] = tensors.dims(value.const_value)
        self.constants.add(value)

    def learn_nonzero(self, dim: Dim) -> None:
        self._nonzero.update(dims.parts(dim).symbols)

    def learn_sizes(self, value: ir.Value, entries: Array) -> None:
        self.sizes[value], self.shapes[value] = entries, entries.shape
        dtype = self.dtypes[value]
        if dtype is not None and all(isinstance(entry, int) for entry in entries.flat):
            self.constants.add(value)
            self._arrays[value] = entries.astype(dtype.numpy())

    def forget_numbers(self) -> None:
        """For when stored tensors have changed."""
        self._arrays = {value: a for value, a in self._arrays.items() if value in self.sizes}

    def learn_replacement(self, old: ir.Value, new: ir.Value) -> None:
        self._replaced[old] = new

    def learn_same_shape(self, old: ir.Value, new: ir.Value) -> None:
        """Keep the symbols that everything downstream was described with."""
        if self.shapes.get(old) is not None and new not in self.constants:
            self.shapes[new] = self.shapes[old]
