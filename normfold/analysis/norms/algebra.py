"""What the values around one tensor x compute, as polynomials in its statistics.

A value that is not computed from x is a parameter. One that is, but in a way that no transfer
function covers, is opaque.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from normfold.analysis import layout as layouts
from normfold.analysis.layout import Axis, Layout
from normfold.analysis.norms import polynomial as poly
from normfold.analysis.norms.polynomial import Polynomial, TooComplex
from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.facts.dims import Dim, Shape
from normfold.graph.facts.facts import Facts
from normfold.io import tensors
from normfold.remarks import Reason, Refusal

MAX_DEPTH = 40  # Twice the longest spelling of a norm that exporters write.
MAX_VALUES = 300  # Bounds the work for one anchor, so that a model takes linear time.
_MAX_PARAMETER = 1 << 24  # A larger constant is treated as known only at run time.
_PRODUCTS = {"Mul": (1, 1), "Div": (1, -1), "Reciprocal": (-1,), "Cast": (1,), "CastLike": (1,)}
Transfer: TypeAlias = Callable[["Algebra", ir.Node], "Term"]


class Mark(Enum):
    """Marks a value that is no polynomial itself, but may lead to one, as |p| does to p²."""

    ABSOLUTE = auto()  # |p|, which only a square may follow.
    LEAST = auto()
    GREATEST = auto()
    FLAT = auto()  # A condition that holds only where c = 0.
    CONDITION = auto()


@dataclass(eq=False)
class Parameter:
    """A tensor that is not computed from x. `array` is None if it is known only at run time."""

    value: ir.Value
    layout: Layout
    array: tensors.Array | None


@dataclass(frozen=True, slots=True)
class Term:
    """What one value is in terms of x, and where its elements lie."""

    polynomial: Polynomial
    layout: Layout
    mark: Mark | None = None
    half_reduced: Axis = ()  # Factors already averaged, when a second reduction does the rest.


class Algebra:
    """Works out the terms of the values around one candidate for x, the `root`."""

    def __init__(
        self, root: ir.Value, shape: Shape, facts: Facts, transfers: Mapping[str, Transfer]
    ) -> None:
        self.facts = facts
        self._root, self._sizes, self._transfers = root, set(shape), transfers
        layout = layouts.of_shape(shape)
        if len(layout) > 1 and layout[0]:
            layout[0][0].is_batch = True
        precision = tensors.limits(facts.dtype(root) or ir.DataType.FLOAT)
        self.arithmetic = poly.Arithmetic(max(2 * float(precision.eps), 1e-14))
        self.terms: dict[ir.Value, Term | None] = {root: Term(poly.INPUT, layout)}
        self.reduced: Axis = ()
        self.assumed: dict[Dim, int] = {}
        self.refusal: Refusal | None = None
        self._independent: set[ir.Value] = set()

    def term(self, value: ir.Value, depth: int = 0) -> Term | None:
        """The value in terms of x; None if it is opaque or has nothing to do with x."""
        if value in self.terms or value in self._independent:
            return self.terms.get(value)
        if nodes.are_twins(value, self._root):
            return self.terms.setdefault(value, self.terms[self._root])
        node = value.producer()
        transfer = self._transfers.get(nodes.op(node))
        exhausted = depth > MAX_DEPTH or len(self.terms) + len(self._independent) > MAX_VALUES
        if node is None or transfer is None or exhausted or not self.facts.is_activation(value):
            self._independent.add(value)
            return None
        inputs = nodes.data_operands(node)
        for item in inputs:
            self.term(item, depth + 1)
        if not any(item in self.terms for item in inputs):
            self._independent.add(value)
            return None
        try:
            self.terms[value] = transfer(self, node) if value.index() == 0 else None
        except TooComplex:
            self.terms[value] = None
        return self.terms[value]

    def operand(self, node: ir.Node, index: int = 0, *marks: Mark) -> Term:
        value = nodes.operand(node, index)
        term = self.terms[value] if value in self.terms else self._parameter(value)
        if term is None or (term.mark and term.mark not in marks):
            raise TooComplex
        return term

    def _parameter(self, value: ir.Value) -> Term:
        shape = self.facts.shape(value)
        if shape is None or 0 in shape:
            raise TooComplex
        # A constant that is expanded to sizes other than those of x may enlarge the result.
        is_plain = all(isinstance(dim, int) or dim in self._sizes for dim in shape)
        array = self.facts.unexpanded(value, _MAX_PARAMETER) if is_plain else None
        is_loose = array is None and self.facts.is_activation(value)
        own = layout = layouts.of_shape(shape, free=True, loose=is_loose)
        if value in self.facts.sizes and (counted := self._count(value)) is not None:
            return Term(counted, layout)
        if array is not None:
            if array.dtype.kind in "OSUc":
                raise TooComplex
            array = array.astype(np.float64)
            if array.size == 1 or (array == array.flat[0]).all():
                return Term(poly.number(float(array.flat[0])), layout)
            if not np.isfinite(array).all():
                raise TooComplex
            axes = zip(array.shape, layout[-array.ndim :])
            own = tuple(() if length == 1 else axis for length, axis in axes)
        return Term(poly.atom(Parameter(value, own, array)), layout)

    def _count(self, value: ir.Value, depth: int = 0) -> Polynomial | None:
        """One number that is a product of dimensions, or a quotient of such products."""
        sizes, node = self.facts.sizes.get(value), value.producer()
        if sizes is None or sizes.size != 1 or node is None or depth > 8:
            number = self.facts.scalar(value)
            return poly.number(number) if number else None
        if (size := sizes.item()) is not None:
            return count(size)
        exponents = _PRODUCTS.get(node.op_type)
        if exponents is None or self.facts.dtype(value) not in tensors.FLOAT_TYPES:
            return None
        product = poly.number(1)
        for item, exponent in zip(nodes.operands(node), exponents):
            if not (factor := self._count(item, depth + 1)):
                return None
            product = self.arithmetic.multiply(product, self.arithmetic.power(factor, exponent))
        return product

    def joined(self, *terms: Term) -> Layout:
        layout = terms[0].layout
        for term in terms[1:]:
            if (both := layouts.broadcast(layout, term.layout, self.assumed)) is None:
                raise TooComplex
            layout = both
        return layout

    def add(self, first: Term, second: Term, sign: float = 1) -> Term:
        total = self.arithmetic.add(first.polynomial, second.polynomial, sign)
        return Term(total, self.joined(first, second))

    def multiply(self, first: Term, second: Term) -> Term:
        product = self.arithmetic.multiply(first.polynomial, second.polynomial)
        return Term(product, self.joined(first, second))

    def power(self, term: Term, exponent: float) -> Term:
        try:
            return Term(self.arithmetic.power(term.polynomial, exponent), term.layout)
        except TooComplex:
            self._explain_power(term.polynomial)
            raise

    def mean(self, term: Term, factors: Axis) -> Polynomial:
        wanted = set(layouts.leaves(factors))
        if not wanted or any(factor.free for factor in wanted):
            raise TooComplex
        self.reduced = self.reduced or layouts.leaves(factors)
        parameters = (a for a in poly.atoms(term.polynomial) if isinstance(a, Parameter))
        varying = any(wanted.intersection(layouts.flat(p.layout)) for p in parameters)
        if varying or wanted != set(layouts.leaves(self.reduced)):
            raise TooComplex
        return self.arithmetic.mean(term.polynomial)

    def standardize(self, term: Term, factors: Axis, epsilon: float, *, centre: bool) -> Term:
        """The transfer function that all fused norms share."""
        if centre:
            term = self.add(term, Term(self.mean(term, factors), ()), -1)
        moment = Term(self.mean(self.multiply(term, term), factors), ())
        return self.multiply(term, self.power(self.add(moment, scalar(epsilon)), -0.5))

    def refuse(self, reason: Reason, because: str, remedy: str = "") -> None:
        self.refusal = self.refusal or Refusal(reason, because, remedy)

    def _explain_power(self, base: Polynomial) -> None:
        atoms = poly.atoms(base)
        if len(base) == 2 and any(isinstance(a, poly.Deviation) for a in atoms):
            self.refuse(
                Reason.EPSILON_OUTSIDE_ROOT,
                "it divides by deviation + ε, which no fused op computes",
                "move ε under the square root in the model's source, and test its accuracy",
            )
        elif poly.VARIANCE in atoms and any(isinstance(a, Parameter | poly.Size) for a in atoms):
            self.refuse(
                Reason.EPSILON_NOT_CONSTANT,
                "its ε or its divisor is not one constant number, as a fused op needs",
                "export with a constant ε and a fixed size for the normalized axes",
            )


def scalar(value: float) -> Term:
    return Term(poly.number(value), ())


def count(size: Dim) -> Polynomial:
    weight, symbols = dims.parts(size)
    powers = frozenset((poly.Size(symbol), symbols.count(symbol)) for symbol in symbols)
    return {powers: float(weight)} if weight else {}
