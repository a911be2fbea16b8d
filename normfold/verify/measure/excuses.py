"""Set aside the differences between outputs that mean nothing to whoever reads them."""

import math
from collections.abc import Container
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np

from normfold.errors import RunError
from normfold.io.tensors import Array
from normfold.options import Feeds
from normfold.verify import limits
from normfold.verify.measure import metrics, ties
from normfold.verify.measure.padding import Padding, blanked
from normfold.verify.pair.side import Side

_MAX_DETECTIONS = 4096  # Matching is quadratic in them.


class Excuses:
    """Finds what may differ in one sample: near ties, the order of detections, padded positions."""

    def __init__(self, candidate: Side, padding: Padding) -> None:
        self._candidate, self.padding = candidate, padding
        self._value_of = cache(partial(candidate.value, feeds=padding.feeds))

    def applied(self, expected: Feeds, actual: Feeds, notes: list[str] | None = None) -> Feeds:
        """`actual` with the expected values in such places. `notes` gets a word on each."""
        notes, padding, mask = [] if notes is None else notes, self.padding, self.padding.name
        tipped = {n: value for n, value in expected.items() if self._is_tipped(n, value, actual[n])}
        result = in_order(expected, actual | tipped, self._candidate.lists)
        for name, value in expected.items():
            error = metrics.gap(value, result[name]).error
            if result[name] is not actual[name] and error < metrics.gap(value, actual[name]).error:
                notes.append(f"'{name}' differs in near ties, or in the order of its rows.")
            hidden = padding.suspected(value) if error else None
            if hidden is None or not value[hidden].any():
                continue  # Where the reference clears them, a caller may rely on that.
            rest = blanked(value, result[name], hidden)
            is_worth_a_run = metrics.gap(value, rest).error * limits.CLEARLY_MORE < error
            if is_worth_a_run and padding.where(value) is not None:
                result[name] = rest
                notes.append(f"'{name}' was not judged at the positions that '{mask}' hides.")
        return result

    def _is_tipped(self, name: str, expected: Any, actual: Any) -> bool:
        if _are_alike(expected, actual) and not np.array_equal(expected, actual):
            with suppress(RunError):
                return ties.is_tipped(name, expected, actual, self._candidate, self._value_of)
        return False


def in_order(expected: Feeds, actual: Feeds, lists: Container[str]) -> Feeds:
    """Rows are matched in all the `lists` together, so a box cannot take another's label."""
    own = {n: v for n, v in expected.items() if n in lists and _are_alike(v, actual[n])}
    if all(np.array_equal(value, actual[name]) for name, value in own.items()):
        return actual
    choices = [actual]
    for rank in (1, 2):  # The rows may stand behind a batch axis.
        for lead in {value.shape[:rank] for value in own.values() if value.ndim >= rank}:
            alike = {name: value for name, value in own.items() if value.shape[:rank] == lead}
            has_rows = rank == 1 or any(value.ndim > 2 for value in alike.values())
            if has_rows and 1 < lead[-1] <= _MAX_DETECTIONS:
                choices.append(actual | _matched(alike, actual, lead))
    return min(choices, key=lambda it: metrics.gap([*own.values()], [it[n] for n in own]).error)


def _are_alike(a: object, b: object) -> bool:
    if not isinstance(a, np.ndarray) or not isinstance(b, np.ndarray):
        return False
    return (a.shape, a.dtype) == (b.shape, b.dtype) and a.dtype.kind in "fiu" and a.size > 0


def _matched(expected: Feeds, actual: Feeds, lead: tuple[int, ...]) -> Feeds:
    def rows(array: Array) -> Array:
        return array.reshape(-1, lead[-1], array.size // math.prod(lead))

    def marks(side: Feeds) -> Array:
        sizes = {name: float(np.abs(value).max()) or 1 for name, value in expected.items()}
        parts = [rows(side[name])[..., : limits.MANY_NUMBERS] / sizes[name] for name in expected]
        return np.concatenate(parts, -1)

    old, new = marks(expected), marks(actual)
    order = np.empty((*old.shape[:2], 1), np.intp)
    for batch in range(len(old)):
        taken = np.zeros(lead[-1])
        for index, row in enumerate(old[batch]):
            order[batch, index] = (np.abs(new[batch] - row).max(-1) + taken).argmin()
            taken[order[batch, index]] = np.inf
    ordered = {name: np.take_along_axis(rows(actual[name]), order, 1) for name in expected}
    return {name: ordered[name].reshape(value.shape) for name, value in expected.items()}
