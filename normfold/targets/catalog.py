"""The targets by name and version, as `--target` takes them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from normfold import providers
from normfold.errors import InputError
from normfold.options import require_choice
from normfold.targets import converters, cpu, cuda, onnxruntime, openvino, tensorrt
from normfold.targets.target import Family, Target, intersect, version_of

GENERIC = "generic"
FAMILIES = {
    "onnxruntime": onnxruntime.ONNXRUNTIME,
    "onnxruntime-cpu": cpu.CPU,
    "onnxruntime-cuda": cuda.CUDA,
    "openvino": openvino.OPENVINO,
    "tensorrt": tensorrt.TENSORRT,
    "mnn": converters.MNN,
    "ncnn": converters.NCNN,
    "rknn": converters.RKNN,
    "qnn": converters.QNN,
    "opencv": converters.OPENCV,
    "tract": converters.TRACT,
    "directml": onnxruntime.DIRECTML,
    "coreml": onnxruntime.COREML,
    "webgpu": onnxruntime.WEBGPU,
    GENERIC: Family("", "Nothing; it is the ONNX standard", {"": Target(GENERIC)}),
}


def resolve(names: Sequence[str], installed: Callable[[str], str | None]) -> Target:
    """One target for all that are named. `installed` gives a runtime's version, if it is there."""
    found = {target.name: target for target in (_one(name, installed) for name in names)}
    return intersect(list(found.values()))


def _one(text: str, installed: Callable[[str], str | None]) -> Target:
    name, colon, version = text.strip().lower().partition(":")
    require_choice("target", name, FAMILIES)
    family = FAMILIES[name]
    if colon and (name == GENERIC or not version_of(version)):
        raise InputError(
            f"cannot read the target {text!r}; write NAME or NAME:VERSION, as in tensorrt:10.3"
        )
    oldest = next(iter(family.releases))
    engine = family.engine or name
    version = (
        version
        or (installed(engine) if engine in providers.ENGINES else None)
        or family.usual
        or oldest
    )
    if (target := family.at(version)) is None:
        raise InputError(
            f"normfold knows {family.label} from {oldest} on, not {version}; name a later one"
        )
    shown = ".".join(map(str, version_of(version)))
    return replace(target, name=f"{name}:{shown}" if shown else name)


def for_checks(names: Sequence[str], version: str | None) -> Target:
    """What a result must keep, whatever its target, to be checked on these providers."""
    release = onnxruntime.ONNXRUNTIME.at(version or "") or onnxruntime.OLDEST
    kinds = {kind for name in names for kind in providers.of(name).kernels}
    if not kinds:  # None of them is onnxruntime's.
        return Target("onnxruntime", unstable_ops=onnxruntime.NEWEST.unstable_ops)
    lost = frozenset(kernel for kernel in release.lost_kernels if kernel.kind in kinds)
    return replace(release, rules=(), lost_kernels=lost)
