"""TensorRT's parser of ONNX."""

from dataclasses import replace

from normfold.targets import measured, rules
from normfold.targets.rules import GROUP_NORM, LAYER_NORM, RMS_NORM
from normfold.targets.target import Family, Target

_RULES = (
    rules.NO_BROADCAST_SCALE,
    rules.NO_STATISTICS,
    rules.only_ranks(GROUP_NORM, 3),
    *rules.new_grid_sample_modes("takes `nearest` for GridSample's mode"),
)
_NO_FP16_FLAG = (
    "TensorRT 11 has no FP16 flag and keeps a float32 file in float32, so --precision float16-safe "
    "does nothing there; give --precision float16."
)


def _release(max_opset: int, *lacking: str) -> Target:
    own, lost = (*_RULES, *rules.lacks(*lacking)), measured.lost_kernels("tensorrt")
    return Target("tensorrt", max_opset, rules=own, lost_kernels=lost)


TENSORRT = Family(
    "TensorRT",
    "The parser and the builder of TensorRT-RTX 1.7, held to the row 10.15. Of the numbered "
    "releases nothing: onnx-tensorrt's source and NVIDIA's notes were read",
    {
        "8.5": replace(_release(17, LAYER_NORM, GROUP_NORM, RMS_NORM), takes_functions=False),
        # Their GroupNormalization wants a scale for each group, as the deprecated version 18 did.
        "8.6": replace(_release(17, GROUP_NORM, RMS_NORM), takes_functions=False),
        "9.0": _release(17, GROUP_NORM, RMS_NORM),
        "10.0": _release(20, GROUP_NORM, RMS_NORM),
        # No highest opset is published for these. GroupNormalization-21 is the newest op known.
        "10.9": _release(21, RMS_NORM),
        "10.15": _release(24),
        "11.0": replace(_release(24), advice={"float16-safe": _NO_FP16_FLAG}),
    },
    usual="8.6",
)
