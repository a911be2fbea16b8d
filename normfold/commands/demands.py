"""Read --min-snr, --min-cosine and --min-top1."""

import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias

from normfold.errors import InputError
from normfold.io.stored_model import StoredModel
from normfold.verify.measure.demands import FLAGS, Demand

Least: TypeAlias = float | str | Mapping[str, float] | Sequence[float | str]
"""A number for every output, or numbers by output: in a mapping, or as "OUTPUT:NUMBER"."""


def parsed(options: Mapping[str, Any]) -> list[Demand]:
    return [
        _demand(figure, output, least)
        for figure, flag in FLAGS.items()
        for output, least in _given(options.get(flag[2:].replace("-", "_")))
    ]


def _given(least: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(least, Mapping):
        yield from least.items()
    elif isinstance(least, str | Real):
        output, _, number = str(least).rpartition(":")  # A name may have colons of its own.
        yield output, number
    else:
        yield from (pair for item in least or () for pair in _given(item))


def _demand(figure: str, output: str, given: Any) -> Demand:
    try:
        least = float(given)
    except (TypeError, ValueError):
        raise InputError(
            f"{FLAGS[figure]} takes a number or OUTPUT:NUMBER, not {given!r}"
        ) from None
    if figure == "kl" and not 0 <= least < math.inf:
        raise InputError("--max-kl must be finite and not negative")
    if not math.isfinite(least) or (figure in ("cosine", "top1") and not 0 <= least <= 1):
        raise InputError("--min-snr must be finite, and --min-cosine and --min-top1 from 0 to 1")
    return Demand(figure, least, output or None)


def require_outputs(demands: Sequence[Demand], model: StoredModel) -> None:
    names = [info.name for info in model.proto.graph.output]
    for demand in demands:
        if demand.output not in (None, *names):
            choices = ", ".join(f"'{name}'" for name in names)
            raise InputError(f"{demand.flag} names no output that is judged; choose from {choices}")
