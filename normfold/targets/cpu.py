"""onnxruntime's CPU provider alone, with onnxruntime's own ops."""

from dataclasses import replace
from pathlib import Path

from normfold.targets.onnxruntime import EMPTY_ROWS, ONNXRUNTIME, own_ops
from normfold.targets.rules import Rule
from normfold.targets.target import Family, Fusion, Target, version_of
from normfold.targets.timings import Timings

TABLE = Path(__file__).with_name("cpu_costs.json")
_TIMINGS = Timings(TABLE, usual_batch=1, only_type="float32")  # It widens float16 for most ops.

# By the first release that was seen to be right.
_RISKS = {
    (1, 24): Rule("Attention", "gives shared keys to the wrong heads"),
    (1, 27): Rule(
        "Attention", "adds the mask before the soft cap", lambda call: "softcap" in call.attributes
    ),
    (1, 30): EMPTY_ROWS,
}


def _on_the_cpu(version: str, release: Target) -> Target:
    risks = (rule for mended, rule in _RISKS.items() if version_of(version) < mended)
    return replace(
        release,
        own_ops=own_ops(version),
        risks=(*release.risks, *risks),
        lost_kernels=frozenset(k for k in release.lost_kernels if k.kind != "CUDA"),
        fusions=release.fusions - {Fusion.OLD_ATTENTION},  # Ours is faster.
        timings=_TIMINGS,
    )


CPU = Family(
    "onnxruntime on the CPU",
    "Inference, in 1.22, 1.24, 1.26, 1.30 and 1.32",
    {version: _on_the_cpu(version, release) for version, release in ONNXRUNTIME.releases.items()},
    engine="onnxruntime",
)
