"""The converters of runtimes for phones and NPUs."""

from normfold.targets.rules import GROUP_NORM, LAYER_NORM, NO_BROADCAST_SCALE, RMS_NORM, Rule, lacks
from normfold.targets.target import Family, Target, lost_kernels

_LAYER_NORM_ONLY = (NO_BROADCAST_SCALE, *lacks(GROUP_NORM, RMS_NORM))
_NEEDS_BIAS = Rule(
    LAYER_NORM, "needs a bias for a LayerNormalization", lambda call: not any(call.inputs[2:])
)
# pnnx drops their axes there.
_REDUCTIONS = {23: "ReduceMean ReduceSum ReduceSumSquare ReduceL1 ReduceL2 ReduceMax ReduceMin"}

_MNN = Target("mnn", rules=_LAYER_NORM_ONLY, takes_functions=False)
_NCNN = Target(
    "ncnn",
    rules=(NO_BROADCAST_SCALE, _NEEDS_BIAS),
    lost_kernels=lost_kernels("correct", _REDUCTIONS),
)
_RKNN = Target("rknn", max_opset=19, rules=_LAYER_NORM_ONLY)

MNN = Family("MNN", "3.6.1 was run", {"": _MNN}, run_from="")
NCNN = Family("ncnn", "pnnx and ncnn 20261020 were run", {"": _NCNN}, run_from="")
RKNN = Family("RKNN", "the wheels of RKNN-Toolkit2 2.3.2 and 2.5.0, and users' logs", {"": _RKNN})
