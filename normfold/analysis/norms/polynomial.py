"""Small polynomials over the quantities that a norm is made of.

Write the input as x = c + μ, where μ is the mean of a set of elements, E[c] = 0 and E[c²] = v.
"""

import math
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

CENTRED, MEAN, VARIANCE = "c", "μ", "v"
MAX_TERMS = 24  # A norm with a scale and a shift, multiplied out, has well under this.
MAX_DEGREE = 6  # A norm needs 2. The rest is room for roots that are squared again.


class Deviation(NamedTuple):
    """√(v + ε) if `centred`, else √(v + μ² + ε)."""

    centred: bool
    epsilon: float


class Size(NamedTuple):
    """An unknown dimension, as it appears when a sum is divided by a count."""

    symbol: int


Atom: TypeAlias = Hashable
Monomial: TypeAlias = frozenset[tuple[Atom, float]]  # Only a Size may have a fractional power.
Polynomial: TypeAlias = dict[Monomial, float]

ONE: Monomial = frozenset()


class TooComplex(Exception):
    """The expression is none that a norm is made of, so its value counts as unknown."""


def monomial(*powers: tuple[Atom, float]) -> Monomial:
    return frozenset(powers)


def number(value: float) -> Polynomial:
    if not math.isfinite(value):
        raise TooComplex
    return {ONE: value} if value else {}


def atom(name: Atom) -> Polynomial:
    return {monomial((name, 1)): 1.0}


INPUT = atom(CENTRED) | atom(MEAN)
_V, _MEAN_SQUARED = monomial((VARIANCE, 1)), monomial((MEAN, 2))


def atoms(polynomial: Polynomial) -> set[Atom]:
    return {name for term in polynomial for name, _ in term}


def as_number(polynomial: Polynomial) -> float | None:
    return polynomial.get(ONE, 0.0) if polynomial.keys() <= {ONE} else None


def times(first: Monomial, second: Monomial) -> Monomial:
    if not first or not second:
        return first or second
    powers = dict(first)
    for name, exponent in second:
        powers[name] = powers.get(name, 0) + exponent
        if abs(powers[name]) > MAX_DEGREE:
            raise TooComplex
    return frozenset(item for item in powers.items() if item[1])


def moment(deviation: Deviation) -> Polynomial:
    """The square of a deviation."""
    uncentred = {} if deviation.centred else {_MEAN_SQUARED: 1.0}
    return {_V: 1.0} | uncentred | number(deviation.epsilon)


def is_nonnegative(polynomial: Polynomial) -> bool:
    return all(
        weight > 0
        and all(n == VARIANCE or isinstance(n, Deviation | Size) or e % 2 == 0 for n, e in term)
        for term, weight in polynomial.items()
    )


class Arithmetic:
    """Computes with polynomials. Terms cancel within `tolerance`, as a stored 1/N is inexact."""

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance

    def close(self, first: float, second: float) -> bool:
        return math.isclose(first, second, rel_tol=self.tolerance)

    def equal(self, first: Polynomial, second: Polynomial) -> bool:
        return first.keys() == second.keys() and all(self.close(first[m], second[m]) for m in first)

    def total(self, terms: Iterable[tuple[Monomial, float]]) -> Polynomial:
        result: Polynomial = {}
        for term, weight in terms:
            if not math.isfinite(weight):
                raise TooComplex
            if term in result and self.close(result[term], -weight):
                del result[term]
            elif weight:
                result[term] = result.get(term, 0.0) + weight
        if len(result) > MAX_TERMS:
            raise TooComplex
        return result

    def add(self, first: Polynomial, second: Polynomial, sign: float = 1) -> Polynomial:
        return self.total([*first.items(), *((m, sign * w) for m, w in second.items())])

    def multiply(self, first: Polynomial, second: Polynomial) -> Polynomial:
        pairs = ((times(m, n), a * b) for m, a in first.items() for n, b in second.items())
        return self.total(item for pair in pairs for item in _without_squared_deviation(*pair))

    def power(self, base: Polynomial, exponent: float) -> Polynomial:
        if exponent in (1, 2):
            return base if exponent == 1 else self.multiply(base, base)
        if (single := self._as_single_term(base)) is None or abs(exponent) > MAX_DEGREE:
            raise TooComplex
        term, weight = single
        is_root = not float(exponent).is_integer()
        # A root or a reciprocal is safe only of something that keeps its sign.
        allowed = all(
            isinstance(name, Deviation | Size) or not (is_root or isinstance(name, str))
            for name, _ in term
        )
        whole = all(isinstance(n, Size) or float(own * exponent).is_integer() for n, own in term)
        if not (allowed and whole) or (is_root and weight < 0) or not 1e-45 < abs(weight) < 1e45:
            raise TooComplex
        powers = frozenset((name, own * exponent) for name, own in term if exponent)
        return self.multiply({powers: weight**exponent}, number(1))

    def mean(self, polynomial: Polynomial) -> Polynomial:
        """E, for a polynomial in which only c varies within the set."""
        terms = []
        for term, weight in polynomial.items():
            degree = dict(term).get(CENTRED, 0)
            if degree not in (0, 1, 2):
                raise TooComplex
            if degree != 1:
                rest = term - {(CENTRED, 2)}
                terms.append((times(rest, _V) if degree else rest, weight))
        return self.total(terms)

    def _as_single_term(self, polynomial: Polynomial) -> tuple[Monomial, float] | None:
        """k·(v + ε) and k·(v + μ² + ε) are single terms: k times a squared deviation."""
        sizes = {frozenset(p for p in term if isinstance(p[0], Size)) for term in polynomial}
        if len(sizes) == 1 and (common := sizes.pop()):
            rest = self._as_single_term({term - common: w for term, w in polynomial.items()})
            return None if rest is None else (rest[0] | common, rest[1])
        if (weight := polynomial.get(_V, 0.0)) > 0:
            epsilon = polynomial.get(ONE, 0.0) / weight
            deviation = Deviation(centred=_MEAN_SQUARED not in polynomial, epsilon=epsilon)
            scaled = {term: weight * own for term, own in moment(deviation).items()}
            fits = deviation.epsilon >= 0 and self.equal(scaled, polynomial)
            return (monomial((deviation, 2)), weight) if fits else None
        return next(iter(polynomial.items())) if len(polynomial) == 1 else None


def _without_squared_deviation(term: Monomial, weight: float) -> Iterator[tuple[Monomial, float]]:
    for name, exponent in term:
        if exponent == 2 and isinstance(name, Deviation):
            rest = term - {(name, 2)}
            yield from ((times(rest, m), weight * w) for m, w in moment(name).items())
            return
    yield term, weight
