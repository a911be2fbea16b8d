"""What normfold found and did, as plain data. These records are also the JSON report's schema."""

from dataclasses import dataclass, field
from enum import StrEnum

FORMAT_VERSION = 3  # Of the JSON report. Raising it needs a migration in report/json.py.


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
    """One numeric check.

    `scope` is "rewrite", "layer", "loss", "output", "shipped", "steps" or "model".
    """

    scope: str
    name: str
    provider: str
    verdict: Verdict
    error: float | None = None
    limit: float | None = None
    worst: Worst | None = None
    detail: str = ""

    @property
    def is_of_an_output(self) -> bool:
        return self.scope in ("output", "shipped", "steps")

    def share(self) -> float:
        """How much of its limit the error takes."""
        return (self.error or 0) / (self.limit or 1)

    def describe(self) -> str:
        subject = {"loss": "layer", "model": ""}.get(self.scope, self.scope)
        subject = "output" if self.is_of_an_output else subject
        where = f"{subject} '{self.name}'" if subject else self.name
        if self.scope == "shipped":
            where += " at onnxruntime's default optimization level"
        if self.scope == "steps":
            where += " over the steps"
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
class Loss:
    """The signal-to-noise ratio of one layer run alone, and its limit, both in dB."""

    layer: str
    provider: str
    format: str
    snr: float
    limit: float
    verdict: Verdict
    cause: str = ""

    def describe(self) -> str:
        return f"{self.snr:.1f} dB in {self.format}, limit {self.limit:.0f} dB"


@dataclass
class Fidelity:
    """What is left of one output. `snr` is in dB, `top1` a share and `kl` in nats, or None."""

    output: str
    provider: str
    snr: float | None
    cosine: float | None
    top1: float | None
    kl: float | None = None

    def describe(self) -> str:
        forms = ("signal-to-noise {:.1f} dB", "centred cosine {:.4f}", "top-1 agreement {:.1%}")
        figures = zip((*forms, "KL divergence {:.2g}"), (self.snr, self.cosine, self.top1, self.kl))
        return ", ".join(form.format(n) for form, n in figures if n is not None) or "no figures"


@dataclass
class Generation:
    """Steps from one start, with a figure for each. Only language models have more than `errors`.

    `reference` and `candidate` are the texts with which each, left to itself, goes on.
    """

    provider: str
    errors: list[float]
    kl: list[float] = field(default_factory=list)
    top1: list[float] = field(default_factory=list)
    prompt: str = ""
    reference: str = ""
    candidate: str = ""

    @property
    def first_difference(self) -> int | None:
        """The first step, counted from 1, at which the two choose other tokens."""
        return next((at for at, share in enumerate(self.top1, start=1) if share < 1), None)


@dataclass
class Risk:
    """A tensor that float16 may not hold: the largest magnitude seen, and what is done about it."""

    tensor: str
    kind: str
    peak: float
    action: str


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
    step: str = ""  # "first" or "further", in a generation.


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
class Part:
    """One model of several: its own report, or else the `error` that kept it from having one."""

    name: str
    report: "Report | None"
    error: str = ""
    is_withheld: bool = False  # `optimize` wrote no result for it.

    @property
    def outcome(self) -> str:
        return "unusable" if self.report is None else self.report.verdict.value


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
    losses: list[Loss] = field(default_factory=list)
    fidelity: list[Fidelity] = field(default_factory=list)
    generations: list[Generation] = field(default_factory=list)
    float16: list[Risk] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    format_version: int = FORMAT_VERSION

    def __bool__(self) -> bool:
        return self.verdict is Verdict.AGREE
