"""onnxruntime on the CPU and on CUDA, and on the providers that run only part of a model."""

from dataclasses import replace

from normfold.targets.target import (
    GROUP_NORM,
    LAYER_NORM,
    RMS_NORM,
    ByOpset,
    Family,
    Target,
    merge_by_opset,
)


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


_RANDOM = "RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
_NO_CPU_KERNEL = {
    22: _ops(f"RoiAlign MaxRoiPool GlobalLpPool Multinomial Bernoulli {_RANDOM}"),
    28: _ops("QuantizeLinear DequantizeLinear Optional OptionalGetElement OptionalHasElement"),
}
_NO_CPU_KERNEL_1_24 = merge_by_opset(_NO_CPU_KERNEL, {22: _ops("LpNormalization")})
_NO_CPU_KERNEL_1_23 = merge_by_opset(
    _NO_CPU_KERNEL_1_24, {23: _ops("QuantizeLinear DequantizeLinear")}
)

# From the kernel registries of the onnxruntime-gpu wheels 1.23, 1.24, 1.26, 1.30 and 1.32. Each
# release lacks what later ones lack, and one that was not read counts as the one before it.
_NO_CUDA_KERNEL = {
    22: _ops("MaxPool InstanceNormalization Dropout Elu Selu ThresholdedRelu EyeLike")
}
_NO_CUDA_KERNEL_1_26 = merge_by_opset(
    _NO_CUDA_KERNEL,
    {19: _ops("Equal"), 20: _ops("ReduceMax ReduceMin")},
    {22: _ops(f"ConvTranspose Cos Sin LSTM RNN Round Softplus Softsign {_RANDOM}")},
)
_NO_CUDA_KERNEL_1_24 = merge_by_opset(
    _NO_CUDA_KERNEL_1_26,
    {16: _ops("RoiAlign"), 19: _ops("Pad Resize Size"), 20: _ops("ConstantOfShape GridSample")},
    {21: _ops("Flatten Identity If Loop Scan"), 22: _ops("GRU GlobalAveragePool GlobalMaxPool")},
    {23: _ops("QuantizeLinear DequantizeLinear")},
)
_NO_CUDA_KERNEL_1_23 = merge_by_opset(
    _NO_CUDA_KERNEL_1_24,
    {19: _ops("AveragePool"), 21: _ops("Cast Reshape Shape Squeeze Transpose Unsqueeze")},
    {22: _ops("Conv HardSigmoid")},
)
# The CPU's fastest Convs work in a blocked layout, and each op without one converts it back.
_NO_BLOCKED_KERNEL = {18: _ops("Resize"), 19: _ops("AveragePool"), 22: _ops("Conv MaxPool")}

NEWEST = Target(
    "onnxruntime",
    "its CPU wheels were run; the kernel registries of its CUDA wheels were read",
    was_run=True,
    takes_onnxruntime_ops=True,
    broadcasts_layer_norm_scale=True,
    slow_ops=frozenset({GROUP_NORM}),
    lost_kernels={"CPU": _NO_CPU_KERNEL, "CUDA": _NO_CUDA_KERNEL},
    prefers_batch_norm=True,
    prefers_hard_activations=True,
    needs_stored_parameters=True,
    fuses_textbook_norms=True,
    fuses_torch_group_norm=True,
    cancels_transposes_across_splits=True,
    last_opset_with_attention_fusion=12,
    unstable_ops=frozenset({GROUP_NORM}),
    shortest_transposed_set=16,  # A block runs at 0.4× with 3, 0.9× with 12 and 1.1× with 16.
    last_opset_with_signed_activations=20,
)


def _release(opset: int, ir_version: int, cuda: ByOpset, cpu: Target = NEWEST) -> Target:
    lost = {**cpu.lost_kernels, "CUDA": cuda}
    return replace(cpu, max_opset=opset, max_ir_version=ir_version, lost_kernels=lost)


_CPU_1_27 = replace(NEWEST, cancels_transposes_across_splits=False)
_CPU_1_26 = replace(
    _CPU_1_27,
    unstable_ops=frozenset({GROUP_NORM, LAYER_NORM}),
    last_opset_with_signed_activations=None,
)
_CPU_1_24 = replace(
    _CPU_1_26, lost_kernels={"CPU": _NO_CPU_KERNEL_1_24, "blocked CPU": _NO_BLOCKED_KERNEL}
)
_CPU_1_23 = replace(
    _CPU_1_24,
    broadcasts_layer_norm_scale=False,
    lost_kernels={**_CPU_1_24.lost_kernels, "CPU": _NO_CPU_KERNEL_1_23},
)
# It crashes at load where a LayerNormalization without a bias gives them.
_CPU_1_18 = replace(_CPU_1_23, gives_layer_norm_statistics=False)

ONNXRUNTIME = Family(
    "onnxruntime",
    {
        "1.18": _release(21, 10, _NO_CUDA_KERNEL_1_23, _CPU_1_18),
        "1.19": _release(21, 10, _NO_CUDA_KERNEL_1_23, _CPU_1_23),
        "1.21": _release(22, 10, _NO_CUDA_KERNEL_1_23, _CPU_1_23),
        "1.23": _release(23, 11, _NO_CUDA_KERNEL_1_23, _CPU_1_23),
        "1.24": _release(25, 13, _NO_CUDA_KERNEL_1_24, _CPU_1_24),
        "1.25": _release(26, 13, _NO_CUDA_KERNEL_1_24, _CPU_1_26),
        "1.26": _release(26, 13, _NO_CUDA_KERNEL_1_26, _CPU_1_26),
        "1.27": _release(26, 13, _NO_CUDA_KERNEL_1_26, _CPU_1_27),
        "1.30": _release(26, 13, _NO_CUDA_KERNEL),
        "1.32": _release(28, 14, _NO_CUDA_KERNEL),
    },
)
# Too old to be targets, but a report may name them as the oldest that load a model.
BEFORE_TARGETS = {
    "1.15": _release(19, 9, _NO_CUDA_KERNEL_1_23, _CPU_1_18),
    "1.17": _release(20, 9, _NO_CUDA_KERNEL_1_23, _CPU_1_18),
}

# What these providers lack runs on the CPU, with copies both ways.
_PROVIDER = Target("", lost_kernels={"CPU": _NO_CPU_KERNEL})
DIRECTML = Family(
    "DirectML",
    {
        "": replace(
            _PROVIDER,
            source="onnxruntime's page on the provider, for 1.24",
            max_opset=20,
            refused_ops=frozenset({GROUP_NORM, RMS_NORM}),
        )
    },
)
COREML = Family(
    "CoreML",
    {
        "": replace(
            _PROVIDER,
            source="`op_builder_factory.cc` in onnxruntime",
            refused_ops=frozenset({RMS_NORM}),
        )
    },
)
_POOLS = "MaxPool AveragePool GlobalMaxPool GlobalAveragePool"
WEBGPU = Family(
    "WebGPU",
    {
        "": replace(
            _PROVIDER,
            source="the provider's list of kernels in onnxruntime",
            max_opset=28,
            refused_ops=frozenset({GROUP_NORM}),
            lost_kernels={"CPU": _NO_CPU_KERNEL, "WebGPU": {22: _ops(f"ConvTranspose {_POOLS}")}},
        )
    },
)
