"""OpenVINO's own reader of ONNX, on the CPU. It has no highest opset, only ops that it lacks."""

from dataclasses import replace

from normfold.targets.target import GROUP_NORM, RMS_NORM, Family, Target

_NEWEST = Target(
    "openvino", "its wheels were run, on the CPU", was_run=True, keeps_channels_last=True
)
_WITHOUT_RMS = replace(
    _NEWEST, refused_ops=frozenset({RMS_NORM}), knows_new_grid_sample_modes=False
)

OPENVINO = Family(
    "OpenVINO",
    {
        "2023.3": replace(_WITHOUT_RMS, refused_ops=frozenset({GROUP_NORM, RMS_NORM})),
        "2026.2": _WITHOUT_RMS,
        "2026.3": _NEWEST,
    },
)
