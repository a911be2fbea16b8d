"""onnxruntime on the CPU and on CUDA, and on the providers that run only part of a model."""

from dataclasses import replace
from functools import partial

from normfold.targets import rules
from normfold.targets.costs import NO_KERNEL, Cost, Pattern
from normfold.targets.rules import GROUP_NORM, LAYER_NORM, RMS_NORM, UNKNOWN, Call, Rule, Sizes
from normfold.targets.target import Family, Fusion, LostKernel, Target, lost_kernels, version_of

_cpu, _cuda = partial(lost_kernels, "CPU"), partial(lost_kernels, "CUDA")
_RANDOM = "RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
_CPU = _cpu(
    {
        22: f"RoiAlign MaxRoiPool GlobalLpPool Multinomial Bernoulli {_RANDOM}",
        28: "QuantizeLinear DequantizeLinear Optional OptionalGetElement OptionalHasElement",
    }
)
# The CPU's fastest Convs work in a blocked layout, and each op without one converts it back.
_BLOCKED = lost_kernels("blocked CPU", {18: "Resize", 19: "AveragePool", 22: "Conv MaxPool"})
_CPU_1_24 = _CPU | _BLOCKED | _cpu({22: "LpNormalization"})
_CPU_1_23 = _CPU_1_24 | _cpu({23: "QuantizeLinear DequantizeLinear"})

# From the kernel registries of the onnxruntime-gpu wheels 1.23, 1.24, 1.26, 1.30 and 1.32. Each
# release lacks what later ones lack, and one that was not read counts as the one before it.
_CUDA = _cuda({22: "MaxPool InstanceNormalization Dropout Elu Selu ThresholdedRelu EyeLike"})
_CUDA_1_26 = _CUDA.union(
    _cuda({19: "Equal", 20: "ReduceMax ReduceMin"}),
    _cuda({22: f"ConvTranspose Cos Sin LSTM RNN Round Softplus Softsign {_RANDOM}"}),
)
_CUDA_1_24 = _CUDA_1_26.union(
    _cuda({16: "RoiAlign", 19: "Pad Resize Size", 20: "ConstantOfShape GridSample"}),
    _cuda({21: "Flatten Identity If Loop Scan", 22: "GRU GlobalAveragePool GlobalMaxPool"}),
    _cuda({23: "QuantizeLinear DequantizeLinear"}),
)
_CUDA_1_23 = _CUDA_1_24.union(
    _cuda({19: "AveragePool", 21: "Cast Reshape Shape Squeeze Transpose Unsqueeze"}),
    _cuda({22: "Conv HardSigmoid"}),
)

_SHORT_SET = 16  # Between Transposes, a block runs at 0.4× with 3, 0.9× with 12 and 1.1× with 16.
_FEW_SETS = 128  # Up to here, saving the calls of nine nodes outweighs a slow kernel.


def _transposed_norm(dtype: str, shape: Sizes) -> float:
    """Squares in float16 are fused at any price, as they may overflow."""
    sets, length = shape
    is_slow = (sets is None or sets > _FEW_SETS) and length is not None and length < _SHORT_SET
    return 12 if is_slow and dtype != "float16" else 3


def _has_signed_activations(quantizer: Call) -> bool:
    codes = quantizer.outputs[0] or UNKNOWN
    return codes.dtype == "int8" and not codes.is_constant


_COSTS: dict[str, Cost] = {
    GROUP_NORM: NO_KERNEL,
    "BatchNormalization": lambda dtype, shape: 1.5 if dtype == "float" and len(shape) > 2 else 2,
    Pattern.TRANSPOSED_NORM: _transposed_norm,
    # Each of these keeps a layer out of the blocked layout.
    Pattern.CLIPPED_AFFINE: 3,
    Pattern.HIDDEN_PARAMETER: 1,
    Pattern.GATED_INPUT: 2,  # No slower here, but the default result is also run in OpenVINO.
}
# Its optimizer breaks some such models.
_SIGNED = "may fail to load int8 activations after opset 20"

NEWEST = Target(
    "onnxruntime",
    takes_onnxruntime_ops=True,
    risks=(Rule("QuantizeLinear", _SIGNED, _has_signed_activations, since=21),),
    lost_kernels=_CPU | _CUDA,
    costs=_COSTS | {Pattern.TRANSPOSED_SPLIT: lambda dtype, shape: 2 if None in shape else 0},
    fusions=frozenset(Fusion),
    unstable_ops=frozenset({GROUP_NORM}),
)
_1_27 = replace(NEWEST, costs=_COSTS)
_1_26 = replace(_1_27, risks=(), unstable_ops=frozenset({GROUP_NORM, LAYER_NORM}))
_1_23 = replace(_1_26, rules=(rules.NO_BROADCAST_SCALE,))
# It crashes at load where a LayerNormalization without a bias gives them.
_1_18 = replace(_1_23, rules=(*_1_23.rules, rules.NO_STATISTICS))


def _release(like: Target, opset: int, ir_version: int, lost: frozenset[LostKernel]) -> Target:
    return replace(like, max_opset=opset, max_ir_version=ir_version, lost_kernels=lost)


OLDEST = _release(_1_18, 21, 10, _CPU_1_23 | _CUDA_1_23)
ONNXRUNTIME = Family(
    "onnxruntime",
    "its CPU wheels were run; the kernel registries of its CUDA wheels were read",
    {
        "1.18": OLDEST,
        "1.19": _release(_1_23, 21, 10, _CPU_1_23 | _CUDA_1_23),
        "1.21": _release(_1_23, 22, 10, _CPU_1_23 | _CUDA_1_23),
        "1.23": _release(_1_23, 23, 11, _CPU_1_23 | _CUDA_1_23),
        "1.24": _release(_1_26, 25, 13, _CPU_1_24 | _CUDA_1_24),
        "1.25": _release(_1_26, 26, 13, _CPU | _CUDA_1_24),
        "1.26": _release(_1_26, 26, 13, _CPU | _CUDA_1_26),
        "1.27": _release(_1_27, 26, 13, _CPU | _CUDA_1_26),
        "1.30": _release(NEWEST, 26, 13, _CPU | _CUDA),
        "1.32": _release(NEWEST, 28, 14, _CPU | _CUDA),
    },
    run_from="1.18",
)
# Too old to be targets, but a report may name them as the oldest that load a model.
BEFORE_TARGETS = {
    "1.15": _release(_1_18, 19, 9, _CPU_1_23 | _CUDA_1_23),
    "1.17": _release(_1_18, 20, 9, _CPU_1_23 | _CUDA_1_23),
}


EMPTY_ROWS = Rule(
    "Attention",
    "may give NaN for a row of scores that are all −∞",
    lambda call: "has_empty_rows" in call.attributes,
)


def own_ops(version: str) -> frozenset[str]:
    """Those that can be the fastest form both on the CPU and on CUDA."""
    # Before 1.20 the bias of a MultiHeadAttention cannot be broadcast over the heads.
    attention = ("MultiHeadAttention", "RotaryEmbedding") if version_of(version) >= (1, 20) else ()
    return frozenset(
        {"SkipSimplifiedLayerNormalization", "Gelu", "FastGelu", "QuickGelu", *attention}
    )


def _provider(
    label: str, source: str, opset: int | None, lacks: str, lost_at_22: str = ""
) -> Family:
    """What a provider lacks runs on the CPU, with copies both ways."""
    own = (rules.NO_BROADCAST_SCALE, *rules.lacks(*lacks.split()))
    lost = _CPU | lost_kernels(label, {22: lost_at_22})
    return Family(label, source, {"": Target(label, opset, rules=own, lost_kernels=lost)})


DIRECTML = _provider(
    "DirectML", "onnxruntime's page on the provider, for 1.24", 20, f"{GROUP_NORM} {RMS_NORM}"
)
COREML = _provider("CoreML", "`op_builder_factory.cc` in onnxruntime", None, RMS_NORM)
WEBGPU = _provider(
    "WebGPU",
    "the provider's list of kernels in onnxruntime",
    28,
    GROUP_NORM,
    lost_at_22="ConvTranspose MaxPool AveragePool GlobalMaxPool GlobalAveragePool",
)
