"""Why a site was left as it was."""

from enum import StrEnum


class Reason(StrEnum):
    """Stable codes; docs/rules.md explains each."""

    ACTIVATION_SHARED = "activation-shared"
    BATCH_STATISTICS = "batch-statistics"
    CHECK_FAILED = "check-failed"
    CHECK_IMPOSSIBLE = "check-impossible"
    EPSILON_AS_FLOOR = "epsilon-as-floor"
    EPSILON_NOT_CONSTANT = "epsilon-not-constant"
    EPSILON_OUTSIDE_ROOT = "epsilon-outside-root"
    EPSILON_PRECISION = "epsilon-precision"
    EXACT_VALUES = "exact-values"
    ILL_CONDITIONED = "ill-conditioned"
    INT8_ACCURACY = "int8-accuracy"
    KEEP_RATE_UNKNOWN = "keep-rate-unknown"
    MODE_IS_INPUT = "mode-is-input"
    NO_FASTER_FORM = "no-faster-form"
    NO_LINEAR_NEIGHBOUR = "no-linear-neighbour"
    NOT_A_NORM = "not-a-norm"
    NOT_PER_CHANNEL = "not-per-channel"
    OPSET_TOO_LOW = "opset-too-low"
    PADDING = "padding"
    QUANTIZED = "quantized"
    SHAPE_UNKNOWN = "shape-unknown"
    SKIPPED = "skipped"
    STATISTICS_IN_USE = "statistics-in-use"
    TARGET_LACKS_OP = "target-lacks-op"
    TOO_LARGE = "too-large"
    UNSTABLE_KERNEL = "unstable-kernel"
    WEIGHT_IS_COMPUTED = "weight-is-computed"
    WEIGHT_IS_INPUT = "weight-is-input"
    WEIGHT_OVERFLOW = "weight-overflow"
    WEIGHT_SHARED = "weight-shared"


class Refusal(Exception):
    """Raised by a rule that recognised its site but must not rewrite it."""

    def __init__(self, reason: Reason, because: str, remedy: str = "") -> None:
        super().__init__(because)
        self.reason = reason
        self.because = because
        self.remedy = remedy
