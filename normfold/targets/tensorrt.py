"""TensorRT's parser of ONNX."""

from dataclasses import replace

from normfold.targets.target import GROUP_NORM, LAYER_NORM, RMS_NORM, Family, Target

# It takes a GridSample mode that it does not know for `nearest`, without a word.
_NEWEST = Target(
    "tensorrt",
    "`docs/operators.md` and the importers of onnx-tensorrt, and TensorRT's changelog",
    max_opset=24,
    gives_layer_norm_statistics=False,
    knows_new_grid_sample_modes=False,
)
# Its GroupNormalization wants a scale for each group, as the deprecated version 18 did.
_LAYER_NORM_ONLY = replace(_NEWEST, refused_ops=frozenset({GROUP_NORM, RMS_NORM}))

TENSORRT = Family(
    "TensorRT",
    {
        "8.5": replace(
            _NEWEST, max_opset=17, refused_ops=frozenset({LAYER_NORM, GROUP_NORM, RMS_NORM})
        ),
        "8.6": replace(_LAYER_NORM_ONLY, max_opset=17),
        "10.0": replace(_LAYER_NORM_ONLY, max_opset=20),
        # No highest opset is published for these. GroupNormalization-21 is the newest op known.
        "10.9": replace(_NEWEST, max_opset=21, refused_ops=frozenset({RMS_NORM})),
        "10.15": _NEWEST,
    },
    usual="8.6",
)
