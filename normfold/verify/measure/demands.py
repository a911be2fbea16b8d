"""Hold the figures of the outputs to what the user asks. That can only fail a candidate."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from normfold.records import Comparison, Fidelity, Verdict
from normfold.verify import explain, limits
from normfold.verify.measure import metrics
from normfold.verify.measure.figures import Figures
from normfold.verify.outcome import Outcome
from normfold.verify.pair.side import Models

FLAGS = {"snr": "--min-snr", "cosine": "--min-cosine", "top1": "--min-top1", "kl": "--max-kl"}
_OTHER_TIMING = (
    "its timing follows from rounded durations, and may have moved, "
    "so it cannot be compared sample by sample"
)
_NO_LAYERS = (
    "this reference has no layers, and outputs alone do not tell a healthy conversion from a "
    "broken one; give --min-snr, --min-cosine, --min-top1 or --max-kl"
)


class Demand(NamedTuple):
    """A bound on one figure of `Fidelity`, for one output or else for each that has it."""

    figure: str
    bound: float
    output: str | None = None

    @property
    def flag(self) -> str:
        return f"{FLAGS[self.figure]} {f'{self.output}:' if self.output else ''}{self.bound:g}"

    def is_met_by(self, item: Fidelity) -> bool:
        figure: float = getattr(item, self.figure)
        return figure <= self.bound if self.figure == "kl" else figure >= self.bound


def judge(
    outcome: Outcome,
    models: Models,
    figures: Figures,
    demands: Sequence[Demand],
    stepped: dict[str, Fidelity],
) -> None:
    """Add the figures to an outcome, and what they leave wanting. The `stepped` ones say more."""
    by_scope = {scope: figures.of(scope) for scope in figures.actual} | {"steps": stepped}
    plain, passes = by_scope["output"] | stepped, outcome.agrees
    outcome.fidelity = list(plain.values())
    for own in outcome.comparisons:
        if own.is_of_an_output and own.name in models.coarse and own.verdict is Verdict.AGREE:
            figure = by_scope.get(own.scope, {}).get(own.name)
            own.detail = figure.describe() if figure else ""
    if models.coarse:
        outcome.notes += explain.optimizer_costs(by_scope["output"], by_scope.get("shipped", {}))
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

    for demand in demands:
        having = [
            (scope, item)
            for scope, found in by_scope.items()
            for name, item in found.items()
            if demand.output in (None, name) and getattr(item, demand.figure) is not None
            if scope == "steps" or name not in stepped
        ]
        for scope, item in having:
            if not demand.is_met_by(item):
                add(scope, item, Verdict.DIFFER, f"{item.describe()}, which misses {demand.flag}")
        if not having:
            detail = f"no output has the figure that {demand.flag} is about; ask for another"
            outcome.stop(models.new.provider, Verdict.INCONCLUSIVE, detail)
    has_layers = models.has_graph or models.has_twin
    for item in (item for item in plain.values() if passes and item.output in models.coarse):
        is_lost = item.snr is not None and item.snr < limits.HOPELESS_DB
        if not has_layers and not demands:
            add("output", item, Verdict.INCONCLUSIVE, _NO_LAYERS)
        elif has_layers and item.output in models.new.timed and (is_lost or item.snr is None):
            add("output", item, Verdict.INCONCLUSIVE, _OTHER_TIMING)
        elif has_layers and is_lost and figures.holds_measurements(item.output):
            add("output", item, Verdict.INCONCLUSIVE, f"it has only {item.describe()}")
            outcome.is_noise = True
