"""What the user asks of the outputs, beyond what the gate does. That can only fail a candidate."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from normfold.records import Comparison, Fidelity, Verdict


class Demand(NamedTuple):
    """The least of one figure of `Fidelity`, for one output or else for each that has it."""

    figure: str
    least: float
    output: str | None = None

    @property
    def flag(self) -> str:
        return f"--min-{self.figure} {f'{self.output}:' if self.output else ''}{self.least:g}"


def unmet(demands: Sequence[Demand], scope: str, found: list[Fidelity]) -> Iterator[Comparison]:
    """A demand that applies to no output has not been met."""
    for demand in demands:
        chosen = (item for item in found if demand.output in (None, item.output))
        having = [item for item in chosen if getattr(item, demand.figure) is not None]
        for item in having:
            if not getattr(item, demand.figure) >= demand.least:
                detail = f"{item.describe()}, which misses {demand.flag}"
                yield Comparison(scope, item.output, item.provider, Verdict.DIFFER, detail=detail)
        if not having and scope == "output":
            detail = f"no output has the figure that {demand.flag} is about; ask for another"
            yield Comparison(
                "model", "the whole model", found[0].provider, Verdict.INCONCLUSIVE, detail=detail
            )
