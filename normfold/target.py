"""What each opset and each onnxruntime release can do. docs/opsets.md gives the sources."""

from collections.abc import Set
from enum import StrEnum


class Target(StrEnum):
    ONNXRUNTIME = "onnxruntime"
    GENERIC = "generic"


OLDEST_RUNNABLE_OPSET = 7

FIRST_OPSET = {
    "InstanceNormalization": 6,
    "LayerNormalization": 17,
    "GroupNormalization": 21,  # Version 18 is deprecated, and the checker rejects it.
    "RMSNormalization": 23,
}

# By the opset from which onnxruntime 1.30 and 1.32 have no kernel for the op.
_NO_CPU_KERNEL = {
    22: {
        *("RoiAlign", "MaxRoiPool", "GlobalLpPool", "Multinomial", "Bernoulli"),
        *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    },
    28: {"QuantizeLinear", "DequantizeLinear", "Optional", "OptionalGetElement"}
    | {"OptionalHasElement"},
}
_NO_CUDA_KERNEL = {
    22: {"MaxPool", "InstanceNormalization", "Dropout", "Elu", "Selu", "ThresholdedRelu", "EyeLike"}
}

# Release, and the highest opset and IR version that it loads.
_RELEASES = (
    ("1.15", 19, 9),
    ("1.17", 20, 9),
    ("1.18", 21, 10),
    ("1.21", 22, 10),
    ("1.23", 23, 11),
    ("1.24", 25, 13),
    ("1.25", 26, 13),
    ("1.32", 28, 14),
)


def lost_kernels(op_types: Set[str], old: int, new: int, *, cuda: bool) -> list[str]:
    """The ops that have a kernel on this provider at opset `old` and none at `new`."""
    table = _NO_CUDA_KERNEL if cuda else _NO_CPU_KERNEL
    return sorted(op for opset, ops in table.items() if old < opset <= new for op in ops & op_types)


def has_cuda_kernel(op_type: str, opset: int) -> bool:
    return not lost_kernels({op_type}, 0, opset, cuda=True)


def oldest_onnxruntime(opset: int, ir_version: int) -> str:
    """The oldest release that loads a model, among those that exist for Python 3.11."""
    fitting = (name for name, top, ir in _RELEASES if opset <= top and ir_version <= ir)
    return next(fitting, f"newer than {_RELEASES[-1][0]}")
