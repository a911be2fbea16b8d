"""What kernels were measured to take, carried over to shapes that were not measured."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

_LAUNCH = 1.0  # Microseconds that the tiniest kernel takes.
# How the time grows with an axis, where that is not in proportion.
_POWERS = {"side": 2, "filters": 0, "kernel": 0, "stride": 0, "groups": 0, "key heads": 0}
_KINDS = ("kernel", "groups")  # A 1 here takes another kernel than any other number.
# The speed of these kernels goes by the width. They do not see how the rows are grouped.
_OF_ROWS = ["batch", "length", "width"]


def _gap(first: int, second: int) -> float:
    return math.log((first + 1) / (second + 1)) ** 2


class Timings:
    """A table of microseconds by site, type, form and shape, as the tools write it."""

    def __init__(self, path: Path, usual_batch: int, only_type: str = "") -> None:
        """With `only_type`, its times stand for those of every type."""
        self._path, self.usual_batch, self._only_type = path, usual_batch, only_type
        self.time = cache(self._time)

    @cached_property
    def _sites(self) -> dict[str, Any]:
        return dict(json.loads(self._path.read_bytes())["sites"])

    def _time(self, sites: str, form: str, dtype: str, *axes: int) -> float:
        """By the nearest shape of these sites, which have commas between them.

        `dtype` is as in a `TensorType`. A form that did not run takes forever.
        """

        def distance(entry: tuple[Sequence[int], Sequence[str], Any]) -> tuple[float, float]:
            shape, names, _ = entry
            if names == _OF_ROWS:
                return _gap(shape[-1], axes[-1]), _gap(math.prod(shape), math.prod(axes))
            pairs = list(zip(shape, axes, names, strict=True))
            is_other_kernel = any((a == 1) != (b == 1) for a, b, name in pairs if name in _KINDS)
            return is_other_kernel, sum(_gap(a, b) for a, b, _ in pairs)

        dtype = self._only_type or ("float32" if dtype == "float" else dtype)
        entries = self._entries(sites, form, dtype)
        shape, names, time = min(entries, key=distance, default=((), (), None))
        if not isinstance(time, int | float):
            return math.inf
        ratios = ((a / b) ** _POWERS.get(n, 1) for a, b, n in zip(axes, shape, names) if a and b)
        return _LAUNCH + max(time - _LAUNCH, 0) * math.prod(ratios)

    def _entries(
        self, sites: str, form: str, dtype: str
    ) -> Iterator[tuple[Sequence[int], Sequence[str], Any]]:
        for site in (self._sites[name] for name in sites.split(", ")):
            for shape, time in zip(site["shapes"], site.get(dtype, {}).get(form, ())):
                if time is not None:
                    yield list(map(int, shape.split("x"))), site["axes"].split(", "), time
