"""Turn a norm's scale or shift, a polynomial in parameters, into operands."""

import math
from functools import reduce

import numpy as np
import onnx_ir as ir

from normfold.analysis import layout as layouts
from normfold.analysis.layout import Layout, Spread
from normfold.analysis.norms.algebra import Parameter
from normfold.analysis.norms.polynomial import ONE, Monomial, Polynomial
from normfold.graph.facts import dims
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Operand, ints, make
from normfold.io import tensors
from normfold.io.tensors import Array
from normfold.passes import weights
from normfold.passes.fuse.relayout import Inexpressible, relayout

MAX_STORED_REPEATS = 1 << 12  # As wide as most layers; more is expanded when the model is loaded.


class Coefficient:
    """Constant numbers for each product of run-time parameters; usually just for the empty one."""

    def __init__(self, polynomial: Polynomial, order: layouts.Axis, facts: Facts) -> None:
        self._facts = facts
        sums: dict[Monomial, Array] = {}
        for powers, weight in polynomial.items():
            numbers, at_run_time = np.full((1,) * len(order), weight), set()
            for parameter, exponent in powers:
                assert isinstance(parameter, Parameter)
                if parameter.array is None:
                    at_run_time.add((parameter, exponent))
                    continue
                with np.errstate(all="ignore"):
                    spread = Spread.of(parameter.array, parameter.layout)
                    numbers = numbers * spread.along(order) ** exponent
            key = frozenset(at_run_time)
            sums[key] = sums[key] + numbers if key in sums else numbers
        self._terms = {
            key: Spread.of(numbers, tuple((factor,) for factor in order)).tight()
            for key, numbers in sums.items()
        }
        self.constant = self._terms[ONE] if self._terms.keys() == {ONE} else None

    @property
    def is_stored(self) -> bool:
        return self.constant is not None or not self._terms

    def is_always(self, number: float) -> bool:
        if self.constant is None:
            return not self._terms and number == 0
        return not self.constant.factors and bool(np.isclose(self.constant.array, number, 1e-7, 0))

    def fits(self, layout: Layout) -> bool:
        """Whether an op whose parameters have this layout can take it."""
        if self.constant is not None:
            return self.constant.on(layout) is not None
        return not self._terms or self._given(layout) is not None

    def as_parameter(self, layout: Layout, dtype: ir.DataType, shape: Operand) -> Operand:
        """With exactly this layout's shape, which is all that some kernels accept."""
        sizes = dims.static(layouts.shape(layout))
        if given := self._given(layout):
            value = cast(given.value, self._facts.dtype(given.value), dtype)
            same = self._facts.shape(given.value) == sizes
            return value if same else make("Reshape", value, ints(sizes or ()))
        numbers = self.constant.on(layout) if self.constant else np.zeros(1)
        assert numbers is not None
        if sizes is None or math.prod(sizes) > max(numbers.size, MAX_STORED_REPEATS):
            return make("Expand", weights.rounded(numbers, dtype), ints(sizes) if sizes else shape)
        return weights.rounded(np.broadcast_to(numbers, sizes), dtype)

    def as_operand(self, layout: Layout, dtype: ir.DataType) -> Operand:
        """For a Mul or an Add on a tensor with this layout."""
        summands = []
        for powers, spread in self._terms.items():
            if (numbers := spread.on(layout)) is None:
                raise Inexpressible
            leading = next((i for i, length in enumerate(numbers.shape) if length != 1), None)
            numbers = numbers.reshape(() if leading is None else numbers.shape[leading:])
            product: Operand | None = weights.rounded(numbers, dtype)
            ordered = sorted(powers, key=lambda item: (-item[1], item[0].value.name))  # type: ignore[attr-defined]
            if ordered and ordered[0][1] > 0 and (numbers == 1).all():
                product = None
            for parameter, exponent in ordered:
                assert isinstance(parameter, Parameter)
                factor = self._broadcastable(parameter, layout, dtype)
                for _ in range(round(abs(exponent))):
                    kind = "Mul" if exponent > 0 else "Div"
                    product = factor if product is None else make(kind, product, factor)
            assert product is not None
            summands.append(product)
        return reduce(lambda a, b: make("Add", a, b), summands)

    def _given(self, layout: Layout) -> Parameter | None:
        """The run-time tensor that is all of this coefficient, if it has just these elements."""
        if len(self._terms) != 1 or self.constant is not None:
            return None
        ((powers, spread),) = self._terms.items()
        (parameter, exponent), *others = powers
        assert isinstance(parameter, Parameter)
        plain = not others and exponent == 1 and not spread.factors and spread.array == 1
        whole = dims.static(self._facts.shape(parameter.value)) is not None
        same = layouts.flat(parameter.layout) == layouts.flat(layout)
        return parameter if plain and whole and same else None

    def _broadcastable(self, parameter: Parameter, layout: Layout, dtype: ir.DataType) -> Operand:
        own = layouts.resolved(parameter.layout)
        factors = set(layouts.flat(own))
        wanted = tuple(axis if factors.intersection(axis) else () for axis in layout)
        value = cast(parameter.value, self._facts.dtype(parameter.value), dtype)
        if ((),) * (len(layout) - len(own)) + own == wanted:
            return value
        if set(layouts.flat(wanted)) != factors:
            raise Inexpressible
        if dims.static(self._facts.shape(parameter.value)) is None:
            raise Inexpressible  # Its unknown sizes may be 1, and rely on being broadcast.
        return relayout(value, own, wanted, [])


def cast(x: Operand, source: ir.DataType | None, target: ir.DataType) -> Operand:
    return x if source == target else make("Cast", x, to=int(target))


def wider(first: ir.DataType, second: ir.DataType) -> ir.DataType:
    if tensors.holds(first, second):
        return first
    return second if tensors.holds(second, first) else ir.DataType.FLOAT
