"""What `python -m tools.matrix.kernels` has found by running each runtime."""

import json
from functools import partial
from pathlib import Path

from normfold.ops.record import ONNXRUNTIME_DOMAIN
from normfold.targets.rules import Call, Rule
from normfold.targets.target import LostKernel

TABLE = Path(__file__).with_name("kernels.json")
_TABLE = json.loads(TABLE.read_bytes())
_BITS = "MatMulNBits"


def lost_kernels(runtime: str, kind: str = "working") -> frozenset[LostKernel]:
    rows = _TABLE["lost"].get(runtime, {}).items()
    return frozenset(LostKernel(kind, op, int(since)) for since, ops in rows for op in ops.split())


def _lacking(runtime: str, kind: str) -> list[str]:
    return str(_TABLE["lacks"].get(runtime, {}).get(kind, "")).split()


def lacking_types(runtime: str) -> frozenset[str]:
    return frozenset(_lacking(runtime, "types"))


def lacking_ops(runtime: str) -> tuple[Rule, ...]:
    """Those of onnxruntime's own that came with a later release."""
    own = partial(Rule, domain=ONNXRUNTIME_DOMAIN)
    return (
        *(own(op, f"has no {op}") for op in _lacking(runtime, "ops")),
        *(
            own(_BITS, f"has no {_BITS} of {bits} bits", partial(_has_bits, bits=int(bits)))
            for bits in _lacking(runtime, "bits")
        ),
    )


def _has_bits(call: Call, bits: int) -> bool:
    return bool(call.attributes.get("bits") == bits)
