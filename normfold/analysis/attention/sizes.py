"""Open sizes that meet in one attention, and so stand for one number."""

from collections import Counter

import onnx_ir as ir

from normfold.graph.facts import dims
from normfold.graph.facts.dims import Dim, Shape
from normfold.graph.facts.facts import Facts
from normfold.remarks import Reason, Refusal


class Sizes:
    """The facts give the batch of the queries and that of a cache a symbol each. Here it is one."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._same: dict[int, Dim] = {}

    def tie(self, first: Dim, second: Dim) -> None:
        """A size of 1 is broadcast, and says nothing of the other."""
        first, second = self.of(first), self.of(second)
        if 1 in (first, second):
            return
        for dim, other in ((first, second), (second, first)):
            number, symbols = dims.parts(dim)
            if len(symbols) == 1 and symbols[0] not in dims.parts(other).symbols:
                size = dims.exact_quotient(other, dims.Unknown(number, ()))
                if size is not None:
                    self._same[symbols[0]] = size
                    return

    def tie_axes(self, first: ir.Value, second: ir.Value) -> None:
        """Of two tensors that an elementwise op lines up."""
        for a, b in zip(self.shape(first)[::-1], self.shape(second)[::-1]):
            self.tie(a, b)

    def tie_counts(self, before: ir.Value, after: ir.Value) -> None:
        """Of the two sides of a Reshape, which have as many elements."""
        shapes = self.facts.shape(before), self.facts.shape(after)
        if shapes[0] is not None and shapes[1] is not None:
            old, new = (dims.parts(self.of(dims.product(shape or ()))) for shape in shapes)
            common = Counter(old.symbols) & Counter(new.symbols)
            divisor = dims.product(map(dims.of_symbol, common.elements()))
            self.tie(*(dims.quotient(count, divisor) or 1 for count in (new, old)))

    def ties(self) -> list[tuple[Dim, Dim]]:
        return [(dims.of_symbol(symbol), self.of(size)) for symbol, size in self._same.items()]

    def of(self, dim: Dim) -> Dim:
        if isinstance(dim, int):
            return dim
        each = (
            self.of(self._same[symbol]) if symbol in self._same else dims.of_symbol(symbol)
            for symbol in dim.symbols
        )
        return dims.product((dims.Unknown(dim.coefficient, ()), *each))

    def shape(self, value: ir.Value) -> Shape:
        if (shape := self.facts.shape(value)) is None:
            raise Refusal(Reason.SHAPE_UNKNOWN, f"the rank of '{value.name}' is not known")
        return tuple(map(self.of, shape))
