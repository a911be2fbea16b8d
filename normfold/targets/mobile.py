"""The converters of runtimes for phones and NPUs."""

from normfold.targets.target import GROUP_NORM, RMS_NORM, Family, Target

_NEWER_NORMS = frozenset({GROUP_NORM, RMS_NORM})
_REDUCTIONS = frozenset(
    f"Reduce{name}" for name in ("Mean", "Sum", "SumSquare", "L1", "L2", "Max", "Min")
)

MNN = Family(
    "MNN",
    {
        "": Target(
            "mnn", "3.6.1 was run", was_run=True, refused_ops=_NEWER_NORMS, takes_functions=False
        )
    },
)
NCNN = Family(
    "ncnn",
    {
        "": Target(
            "ncnn",
            "pnnx and ncnn 20261020 were run",
            was_run=True,
            needs_layer_norm_bias=True,
            lost_kernels={"correct": {23: _REDUCTIONS}},  # pnnx drops their axes there.
        )
    },
)
RKNN = Family(
    "RKNN",
    {
        "": Target(
            "rknn",
            "the wheels of RKNN-Toolkit2 2.3.2 and 2.5.0, and users' logs",
            max_opset=19,
            refused_ops=_NEWER_NORMS,
        )
    },
)
