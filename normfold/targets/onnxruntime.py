"""onnxruntime on the CPU and on CUDA, and on the providers that run only part of a model."""

from dataclasses import replace

from normfold.targets import measured, rules
from normfold.targets.costs import NO_KERNEL, Cost, Pattern
from normfold.targets.rules import (
    GROUP_NORM,
    INSTANCE_NORM,
    LAYER_NORM,
    RMS_NORM,
    UNKNOWN,
    Call,
    Rule,
    Sizes,
    lacks,
)
from normfold.targets.target import Family, Fusion, LostKernel, Target, version_of

# The CPU's fastest Convs work in a blocked layout. Up to 1.24 its optimizer does not know these
# versions of the ops, and each that is left out converts the layout back.
_BLOCKED = frozenset(
    LostKernel("blocked CPU", op, since)
    for op, since in {"Resize": 18, "AveragePool": 19, "Conv": 22, "MaxPool": 22}.items()
)
# Those whose registry was read. Any other counts as the one before it, or else as the first.
_GPU_WHEELS = ("1.23", "1.24", "1.26", "1.30", "1.32")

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

_1_30 = Target(
    "onnxruntime",
    takes_onnxruntime_ops=True,
    risks=(Rule("QuantizeLinear", _SIGNED, _has_signed_activations, since=21),),
    costs=_COSTS | {Pattern.TRANSPOSED_SPLIT: lambda dtype, shape: 2 if None in shape else 0},
    fusions=frozenset(Fusion),
    unstable_ops=frozenset({GROUP_NORM}),
)
_1_27 = replace(_1_30, costs=_COSTS)
_1_26 = replace(_1_27, risks=(), unstable_ops=frozenset({GROUP_NORM, LAYER_NORM}))
_1_23 = replace(_1_26, rules=(rules.NO_BROADCAST_SCALE,))
# It crashes at load where the results of a LayerNormalization without a bias have two readers.
_1_18 = replace(_1_23, rules=(*_1_23.rules, rules.NEEDS_BIAS, rules.NO_STATISTICS))


def _release(version: str, like: Target, opset: int, ir_version: int) -> Target:
    name, number = f"onnxruntime:{version}", version_of(version)
    *_, wheel = _GPU_WHEELS[0], *(own for own in _GPU_WHEELS if version_of(own) <= number)
    lost = measured.lost_kernels(name, "CPU") | measured.lost_kernels(
        f"onnxruntime-gpu:{wheel}", "CUDA"
    )
    return replace(
        like,
        max_opset=opset,
        max_ir_version=ir_version,
        lacking_types=measured.lacking_types(name),
        rules=(*like.rules, *measured.lacking_ops(name)),
        lost_kernels=lost | _BLOCKED if number < (1, 25) else lost,
    )


_RELEASES = {
    row[0]: _release(*row)
    for row in (
        ("1.15", _1_18, 19, 9),
        ("1.17", _1_18, 20, 9),
        ("1.18", _1_18, 21, 10),
        ("1.19", _1_23, 21, 10),
        ("1.20", _1_23, 21, 10),
        ("1.21", _1_23, 22, 10),
        ("1.22", _1_23, 22, 10),
        ("1.23", _1_23, 23, 11),
        ("1.24", _1_26, 25, 13),
        ("1.25", _1_26, 26, 13),
        ("1.26", _1_26, 26, 13),
        ("1.27", _1_27, 26, 13),
        ("1.28", _1_27, 26, 13),
        ("1.29", _1_27, 26, 13),
        ("1.30", _1_30, 26, 13),
        ("1.31", _1_30, 26, 13),
        ("1.32", _1_30, 28, 14),
    )
}
OLDEST, NEWEST = _RELEASES["1.18"], _RELEASES["1.32"]
# Too old to be targets, but a report may name them as the oldest that load a model.
BEFORE_TARGETS = {version: _RELEASES[version] for version in ("1.15", "1.17")}
ONNXRUNTIME = Family(
    "onnxruntime",
    "Inference on the CPU, in each release. Of CUDA the kernel registries were read",
    {version: own for version, own in _RELEASES.items() if version not in BEFORE_TARGETS},
)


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


def _provider(label: str, source: str, opset: int | None, *own: Rule, advice: str = "") -> Family:
    """What a provider lacks runs on the CPU, with copies both ways."""
    on_the_cpu = (kernel for kernel in NEWEST.lost_kernels if kernel.kind == "CPU")
    target = Target(
        label,
        opset,
        rules=(rules.NO_BROADCAST_SCALE, *own),
        lost_kernels=measured.lost_kernels(label.lower(), label).union(on_the_cpu),
        advice={"": advice} if advice else {},
    )
    return Family(label, source, {"": target})


DIRECTML = _provider(
    "DirectML", "Nothing; its table of kernels in 1.24 was read", 20, *lacks(GROUP_NORM, RMS_NORM)
)
COREML = _provider(
    "CoreML",
    "Nothing; the provider's source was read",
    None,
    *lacks(RMS_NORM),
    *rules.only_stored_parameters(LAYER_NORM, GROUP_NORM, INSTANCE_NORM),
    advice="CoreML takes norms only with the provider option ModelFormat=MLProgram.",
)
WEBGPU = _provider(
    "WebGPU",
    "Loading and placement, in onnxruntime-ep-webgpu 0.5.0 on a software adapter",
    28,
    *lacks(GROUP_NORM),
    *rules.no_float16("LSTM"),
)
