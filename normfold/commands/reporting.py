"""The parts of a report that say what was run, and on what."""

import hashlib
import platform
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

import normfold
from normfold import providers
from normfold.io import protos
from normfold.io.stored_model import StoredModel
from normfold.options import Settings
from normfold.records import ModelInfo, Report
from normfold.runners.runtime import Runtime
from normfold.targets.reach import oldest_onnxruntime


def model_info(
    stored: StoredModel, *, on_disk: bool = True, made_from: StoredModel | None = None
) -> ModelInfo:
    proto, origin = stored.proto, stored.origin
    is_file = on_disk and origin.path is not None
    return ModelInfo(
        str(origin.path) if is_file else None,
        sum(1 for _ in protos.all_nodes(proto)),
        sum(size for _, size, _ in origin.stamps.values()) if is_file else stored.size(),
        stored.opset,
        proto.ir_version,
        oldest_onnxruntime(stored.traits, made_from.traits if made_from else None),
    )


def new_report(command: str, reference: StoredModel, settings: Settings) -> Report:
    versions = {
        "normfold": normfold.__version__,
        "python": platform.python_version(),
        **{module.__name__: module.__version__ for module in (np, onnx, ir)},
    }
    return Report(command, model_info(reference), seed=settings.seed, versions=versions)


def add_hashes(info: ModelInfo, paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            info.sha256[path.name] = hashlib.file_digest(file, "sha256").hexdigest()


def note_providers(report: Report, runtime: Runtime) -> None:
    report.providers = runtime.settings.providers
    report.notes += runtime.settings.notes
    for provider in report.providers:
        note_version(report, runtime, provider)


def note_version(report: Report, runtime: Runtime, provider: str) -> None:
    report.versions[providers.of(provider).engine.name] = runtime.version(provider)
    if device := runtime.device(provider):
        report.versions[f"{provider} device"] = device
    for name in filter(None, (provider, providers.of(provider).behind)):
        if options := options_text(runtime, name):
            report.versions[f"{name} options"] = options


def options_text(runtime: Runtime, provider: str) -> str:
    return " ".join(f"{key}={value}" for key, value in sorted(runtime.options_of(provider).items()))
