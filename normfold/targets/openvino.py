"""OpenVINO's own reader of ONNX, on the CPU. It has no highest opset, only ops that it lacks."""

from normfold.targets import measured, rules
from normfold.targets.costs import Cost, Pattern
from normfold.targets.rules import GROUP_NORM, RMS_NORM, Rule, lacks
from normfold.targets.target import Family, Target

_COSTS: dict[str, Cost] = {
    Pattern.GATED_INPUT: 3,  # With it, the PP-OCR models run at 0.7×.
    # Its Convs keep the channels last, and a copy into another layout costs more than fusing saves.
    Pattern.TRANSPOSED_NORM: 27,  # Up to three times the primitives.
    Pattern.CHANNELS_LAST_GROUP_NORM: 10,
}

_2026_3 = (rules.NO_BROADCAST_SCALE,)
_2026_2 = (
    *_2026_3,
    *lacks(RMS_NORM, "RotaryEmbedding"),
    *rules.new_grid_sample_modes("does not load a GridSample in mode"),
    rules.NO_STATISTICS,
)
_2026_1 = (*_2026_2, *lacks(GROUP_NORM))
_2023_3 = (
    *_2026_1,
    *lacks("Attention"),
    Rule("Pad", "does not load a Pad with `axes`", lambda call: any(call.inputs[3:])),
    Rule("Resize", "does not load a Resize with `axes`", lambda call: "axes" in call.attributes),
)
_RULES = {"2023.3": _2023_3, "2026.1": _2026_1, "2026.2": _2026_2, "2026.3": _2026_3}
_LOST = measured.lost_kernels("openvino")

OPENVINO = Family(
    "OpenVINO",
    "Inference on the CPU, in 2026.5; each older row was tried with some models",
    {
        version: Target(
            "openvino", takes_functions=False, rules=own, costs=_COSTS, lost_kernels=_LOST
        )
        for version, own in _RULES.items()
    },
)
