"""Why a node stays in float32."""

from enum import Enum

_OVERFLOWS, _IS_COARSE = "it may overflow", "it may lose resolution"


class Cause(Enum):
    """What the report calls such a place, and what it says of it."""

    ASKED = "kept", "--keep-float32 names it"
    EXACT = "id, position or phase", _IS_COARSE
    FAINT = "power, root or divisor", f"{_OVERFLOWS} or lose resolution"
    INPUT = "raw input", f"{_OVERFLOWS} or lose resolution"
    SCALER = "raw input", "it may overflow or lose resolution, by the model's own scaler"
    OFFSET = "offset", _IS_COARSE
    COUNT = "size or count", f"{_OVERFLOWS} or lose resolution"
    OPEN_SUM = "sum over an open axis", _OVERFLOWS
    EXPONENTIAL = "exponential", _OVERFLOWS
    SQUARE = "square", _OVERFLOWS
    RANGE = "large values", _OVERFLOWS
    SMALL = "small values", _IS_COARSE
    UNMEASURED = "body", "no input reached it, so it could not be measured"
    NO_FORM = "op", "it has no float16 form that is sure to run"

    def __init__(self, kind: str, because: str) -> None:
        self.kind, self.because = kind, because
