"""Hold the figures of the outputs to what the user asks. That can only fail a candidate."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from normfold.records import Comparison, Fidelity, Verdict
from normfold.verify import explain, limits
from normfold.verify.measure import metrics
from normfold.verify.measure.figures import Figures
from normfold.verify.outcome import Outcome
from normfold.verify.pair.side import Models

_OTHER_TIMING = (
    "its timing follows from rounded durations, and may have moved, "
    "so it cannot be compared sample by sample"
)
_NO_LAYERS = (
    "this reference has no layers, and outputs alone do not tell a healthy conversion from a "
    "broken one; give --min-snr, --min-cosine or --min-top1"
)


class Demand(NamedTuple):
    """The least of one figure of `Fidelity`, for one output or else for each that has it."""

    figure: str
    least: float
    output: str | None = None

    @property
    def flag(self) -> str:
        return f"--min-{self.figure} {f'{self.output}:' if self.output else ''}{self.least:g}"


def judge(outcome: Outcome, models: Models, figures: Figures, demands: Sequence[Demand]) -> None:
    """Add the figures to an outcome, and what they leave wanting."""
    by_scope = {scope: figures.of(scope) for scope in figures.actual}
    plain, passes = by_scope["output"], outcome.agrees
    outcome.fidelity = list(plain.values())
    for own in outcome.comparisons:
        if own.is_of_an_output and own.name in models.coarse and own.verdict is Verdict.AGREE:
            figure = by_scope.get(own.scope, {}).get(own.name)
            own.detail = figure.describe() if figure else ""
    if models.coarse:
        outcome.notes += explain.optimizer_costs(plain, by_scope.get("shipped", {}))
        outcome.notes += (
            f"The length of '{name}' follows from rounded durations, and may be another. "
            "Its figures are from the inputs on which it is the same."
            for name in plain
            if name in models.new.timed
        )
    cause = ""
    if outcome.spread and passes:
        cause = f"each layer passes, so the loss is spread out: their noise is {outcome.spread}"

    def add(scope: str, item: Fidelity, verdict: Verdict, detail: str) -> None:
        subject = Comparison(scope, item.output, item.provider, verdict)
        outcome.comparisons.append(replace(subject, detail=metrics.joined(detail, cause)))

    for (scope, found), demand in product(by_scope.items(), demands):
        chosen = (item for item in found.values() if demand.output in (None, item.output))
        having = [item for item in chosen if getattr(item, demand.figure) is not None]
        for item in having:
            if not getattr(item, demand.figure) >= demand.least:
                add(scope, item, Verdict.DIFFER, f"{item.describe()}, which misses {demand.flag}")
        if not having and scope == "output":
            detail = f"no output has the figure that {demand.flag} is about; ask for another"
            outcome.stop(models.new.provider, Verdict.INCONCLUSIVE, detail)
    for item in (item for item in plain.values() if passes and item.output in models.coarse):
        is_lost = item.snr is not None and item.snr < limits.HOPELESS_DB
        if not models.has_graph and not demands:
            add("output", item, Verdict.INCONCLUSIVE, _NO_LAYERS)
        elif models.has_graph and item.output in models.new.timed and (is_lost or item.snr is None):
            add("output", item, Verdict.INCONCLUSIVE, _OTHER_TIMING)
        elif models.has_graph and is_lost and figures.holds_measurements(item.output):
            add("output", item, Verdict.INCONCLUSIVE, f"it has only {item.describe()}")
            outcome.is_noise = True
