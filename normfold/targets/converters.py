"""Runtimes that read ONNX with a converter of their own, mostly for phones and NPUs.

`python -m tools.matrix` has found each of these rules, and shows that they are enough.
"""

from typing import Any

from normfold.targets import measured, rules
from normfold.targets.rules import (
    GROUP_NORM,
    INSTANCE_NORM,
    LAYER_NORM,
    NO_BROADCAST_SCALE,
    RMS_NORM,
    Rule,
    lacks,
    no_float16,
    only_ranks,
)
from normfold.targets.target import Family, Fusion, Target


def _family(label: str, source: str, *own: Rule, **facts: Any) -> Family:
    name = label.lower()
    lost = measured.lost_kernels(name)
    target = Target(name, rules=(NO_BROADCAST_SCALE, *own), lost_kernels=lost, **facts)
    return Family(label, source, {"": target})


_NO_HALVES = "ncnn loads no float16 file. Give --precision float16-safe, and pnnx its own fp16=1"

MNN = _family("MNN", "Inference, in 3.6.1", *lacks(GROUP_NORM, RMS_NORM), takes_functions=False)
NCNN = _family(
    "ncnn",
    "Inference, with pnnx and ncnn 20261020",
    rules.NEEDS_BIAS,
    *rules.only_stored_parameters(LAYER_NORM, RMS_NORM, GROUP_NORM, INSTANCE_NORM),
    *rules.only_the_last_axis(RMS_NORM),
    only_ranks(INSTANCE_NORM, 4, 5),
    fusions=frozenset({Fusion.TORCH_GROUP_NORM}),
    refused_precisions={"float16": _NO_HALVES},
)
RKNN = _family(
    "RKNN", "The simulator of RKNN-Toolkit2 2.5.0", *lacks(GROUP_NORM, RMS_NORM), max_opset=19
)
QNN = _family(
    "QNN",
    "The HTP backend's simulator, in onnxruntime-qnn 2.7.0",
    *lacks(GROUP_NORM),
    *rules.only_the_last_axis(LAYER_NORM, RMS_NORM),
    only_ranks(LAYER_NORM, 1, 4),
    only_ranks(INSTANCE_NORM, 3, 4),
    # With four axes it is wrong if the second is longer than the third.
    only_ranks(RMS_NORM, 1, 3),
)
OPENCV = _family(
    "OpenCV",
    "Inference, in 5.1.0",
    only_ranks(INSTANCE_NORM, 4, 4),
    only_ranks(GROUP_NORM, 4, 4),
    *no_float16(LAYER_NORM),
)
TRACT = _family("tract", "Inference, in 0.23.9", *no_float16("Gemm"))
