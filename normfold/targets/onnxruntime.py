"""onnxruntime 1.30 and 1.32. docs/opsets.md says how each fact was found."""

from normfold.targets.target import Target

NO_CPU_KERNEL = {
    22: frozenset(
        {"RoiAlign", "MaxRoiPool", "GlobalLpPool", "Multinomial", "Bernoulli"}
        | {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
    ),
    28: frozenset(
        {"QuantizeLinear", "DequantizeLinear"}
        | {"Optional", "OptionalGetElement", "OptionalHasElement"}
    ),
}
NO_CUDA_KERNEL = {
    22: frozenset(
        {"MaxPool", "InstanceNormalization", "Dropout", "Elu", "Selu", "ThresholdedRelu", "EyeLike"}
    )
}

ONNXRUNTIME = Target(
    "onnxruntime",
    missing_ops=frozenset({"GroupNormalization"}),
    lost_kernels={"CPU": NO_CPU_KERNEL, "CUDA": NO_CUDA_KERNEL},
    prefers_batch_norm=True,
    prefers_hard_sigmoid=True,
    fuses_textbook_norms=True,
    last_opset_with_attention_fusion=12,
    needs_stored_parameters=True,
    needs_safeguards=True,
)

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


def checker(providers: list[str]) -> Target:
    """What a result must keep, whatever its target, to be checked on these providers."""
    on_cuda = {"CUDA": NO_CUDA_KERNEL} if "cuda" in providers else {}
    return Target("onnxruntime", lost_kernels={"CPU": NO_CPU_KERNEL} | on_cuda)


def oldest_onnxruntime(opset: int, ir_version: int) -> str:
    """The oldest release that loads a model, among those that exist for Python 3.11."""
    fitting = (name for name, top, ir in _RELEASES if opset <= top and ir_version <= ir)
    return next(fitting, f"newer than {_RELEASES[-1][0]}")
