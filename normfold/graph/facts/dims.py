"""Dimensions that may be unknown: an int, or a rational multiple of a product of symbols."""

import itertools
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

_SYMBOLS = itertools.count()


class Unknown(NamedTuple):
    """Two unknowns that compare equal are equal on every run; others may or may not be."""

    coefficient: Fraction
    symbols: tuple[int, ...]


Dim: TypeAlias = int | Unknown
Shape: TypeAlias = tuple[Dim, ...]
Typed: TypeAlias = tuple[ir.DataType | None, Shape | None]


def fresh() -> Unknown:
    return of_symbol(next(_SYMBOLS))


def of_symbol(symbol: int) -> Unknown:
    return Unknown(Fraction(1), (symbol,))


def fresh_shape(rank: int) -> Shape:
    return tuple(fresh() for _ in range(rank))


def parts(dim: Dim) -> Unknown:
    return dim if isinstance(dim, Unknown) else Unknown(Fraction(dim), ())


def product(dims: Iterable[Dim]) -> Dim:
    number: int | Fraction = 1
    symbols: list[int] = []
    for dim in dims:
        if isinstance(dim, Unknown):
            number *= dim.coefficient
            symbols += dim.symbols
        else:
            number *= dim
    return Unknown(Fraction(number), tuple(sorted(symbols))) if symbols and number else int(number)


def quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The result of a division that is known to leave no remainder, if it can be written."""
    (top, symbols), (bottom, removed) = parts(dividend), parts(divisor)
    left = list(symbols)
    for symbol in removed:
        if symbol not in left:
            return None
        left.remove(symbol)
    if bottom == 0:
        return None
    number = top / bottom
    if left:
        return Unknown(number, tuple(left))
    return int(number) if number.denominator == 1 else None


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if the division leaves no remainder whatever the symbols stand for."""
    result = quotient(dividend, divisor)
    return result if result is not None and parts(result).coefficient.denominator == 1 else None


def static(shape: Iterable[Dim] | None) -> tuple[int, ...] | None:
    if shape is None:
        return None
    dims = tuple(shape)
    known = tuple(dim for dim in dims if isinstance(dim, int))
    return known if len(known) == len(dims) else None


def evaluate(dim: Dim, sizes: Mapping[int, int]) -> int:
    number, symbols = parts(dim)
    for symbol in symbols:
        number *= sizes[symbol]
    return int(number)
