"""What normfold found and did, as plain data. These records are also the JSON report's schema."""

from dataclasses import dataclass, field
from enum import StrEnum

FORMAT_VERSION = 1  # Of the JSON report. Raising it needs a migration in report/json.py.


class Verdict(StrEnum):
    """What a check, or all of them together, found."""

    AGREE = "agree"
    DIFFER = "differ"
    INCONCLUSIVE = "inconclusive"
    UNCHECKED = "unchecked"


@dataclass
class Worst:
    """The element on which two tensors are furthest apart."""

    index: list[int]
    reference: float
    candidate: float


@dataclass
class Comparison:
    """One numeric check. `scope` is "rewrite", "layer", "output", "shipped" or "model"."""

    scope: str
    name: str
    provider: str
    verdict: Verdict
    error: float | None = None
    limit: float | None = None
    worst: Worst | None = None
    detail: str = ""

    def describe(self) -> str:
        subject = {"shipped": "output", "model": ""}.get(self.scope, self.scope)
        where = f"{subject} '{self.name}'" if subject else self.name
        if self.scope == "shipped":
            where += " at onnxruntime's default optimization level"
        return f"{where} on {self.provider}: {self.facts()}"

    def facts(self) -> str:
        facts = [self.detail] if self.detail else []
        if self.error is not None and self.limit is not None:
            facts.insert(0, f"error {self.error:.2g}, limit {self.limit:.2g}")
        if worst := self.worst:
            digits = 7 if f"{worst.candidate:.7g}" != f"{worst.reference:.7g}" else 16
            facts.append(
                f"worst element {worst.index} is {worst.candidate:.{digits}g}, "
                f"should be {worst.reference:.{digits}g}"
            )
        return "; ".join(facts)


@dataclass
class Site:
    """A norm or a neighbouring construct, and what became of it.

    `outcome` is "folded", "fused", "evaluated", "removed", "converted", "calibrated",
    "respelled", "native" or "left". A site that is not fully dealt with carries a `reason` code.
    """

    kind: str
    place: str
    outcome: str = "left"
    form: str = ""
    scope: str = ""
    axes: list[int] | None = None
    groups: int | None = None
    epsilon: float | None = None
    dtype: str | None = None
    mode: str = "eval"
    overflow_risk: bool = False
    reason: str | None = None
    because: str = ""
    remedy: str = ""


@dataclass
class Rewrite:
    """A patch that was applied."""

    rule: str
    place: str
    removed: list[str]
    added: list[str]


@dataclass
class Drift:
    """How far calibration moved one layer's statistics; None where it had none before."""

    place: str
    values_per_channel: int
    mean_shift: float | None
    variance_ratio: float | None


@dataclass
class Timing:
    """`speedup` is over the first model, and `interval` holds it with 95% confidence."""

    model: str
    provider: str
    threads: int
    shapes: dict[str, list[int]]
    runs: int
    median_ms: float
    quartiles_ms: list[float]
    load_ms: float
    speedup: float
    interval: list[float]
    within_noise: bool


@dataclass
class ModelInfo:
    """`size` is in bytes, with the weights; `sha256` covers the model and its data files."""

    path: str | None
    nodes: int
    size: int
    opset: int
    ir_version: int
    oldest_onnxruntime: str
    sha256: dict[str, str] = field(default_factory=dict)


@dataclass
class Report:
    """The outcome of a command. True only if the models agree."""

    command: str
    reference: ModelInfo
    candidate: ModelInfo | None = None
    verdict: Verdict = Verdict.UNCHECKED
    explanation: str = ""
    target: str | None = None
    seed: int = 0
    providers: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    mode_changes: dict[str, int] = field(default_factory=dict)
    dropped_outputs: list[str] = field(default_factory=list)
    drift: list[Drift] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    rewrites: list[Rewrite] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    format_version: int = FORMAT_VERSION

    def __bool__(self) -> bool:
        return self.verdict is Verdict.AGREE
