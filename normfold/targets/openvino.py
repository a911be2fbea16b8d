"""OpenVINO's own reader of ONNX, on the CPU. It has no highest opset, only ops that it lacks."""

from dataclasses import replace

from normfold.targets.target import GROUP_NORM, RMS_NORM, Family, Target

_NEWEST = Target(
    "openvino",
    "its wheels were run, on the CPU",
    was_run=True,
    takes_functions=False,
    has_slow_hard_sigmoid=True,
    keeps_channels_last=True,
)
_2026_2 = replace(
    _NEWEST,
    refused_ops=frozenset({RMS_NORM, "RotaryEmbedding"}),
    knows_new_grid_sample_modes=False,
    gives_layer_norm_statistics=False,
)
_2026_1 = replace(_2026_2, refused_ops=_2026_2.refused_ops | {GROUP_NORM})
_2023_3 = replace(
    _2026_1,
    refused_ops=_2026_1.refused_ops | {"Attention"},
    needs_all_axes=frozenset({"Pad", "Resize"}),
)

OPENVINO = Family(
    "OpenVINO",
    {
        "2023.3": _2023_3,
        "2026.1": _2026_1,
        "2026.2": _2026_2,
        "2026.3": _NEWEST,
    },
)
