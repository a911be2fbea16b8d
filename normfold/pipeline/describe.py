"""The parts of a report that say what was run, on what, and with which verdict."""

import hashlib
import platform
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

import normfold
from normfold.errors import InputError
from normfold.graph import protos, save, staging
from normfold.graph.snapshot import Snapshot
from normfold.options import Data, Settings
from normfold.records import Comparison, ModelInfo, Report, Verdict
from normfold.report import files
from normfold.target import oldest_onnxruntime
from normfold.verify import compare, data
from normfold.verify.runtime import Runtime


def model_info(snapshot: Snapshot, *, on_disk: bool = True) -> ModelInfo:
    proto, origin = snapshot.proto, snapshot.origin
    is_file = on_disk and origin.path is not None
    return ModelInfo(
        str(origin.path) if is_file else None,
        sum(1 for _ in protos.all_nodes(proto)),
        sum(size for _, size, _ in origin.stamps.values()) if is_file else snapshot.size(),
        snapshot.opset,
        proto.ir_version,
        oldest_onnxruntime(snapshot.opset, proto.ir_version),
    )


def new_report(command: str, reference: Snapshot, settings: Settings) -> Report:
    versions = {
        "normfold": normfold.__version__,
        "python": platform.python_version(),
        **{module.__name__: module.__version__ for module in (np, onnx, ir)},
    }
    return Report(command, model_info(reference), seed=settings.seed, versions=versions)


def require_writable_reports(settings: Settings, *sources: Snapshot) -> None:
    for path in settings.reports:
        files.renderer(path)
        require_free(path, *sources)


def require_free(path: Path, *sources: Snapshot) -> None:
    staging.require_writable(path)
    for source in sources:
        save.require_not_source(path, source.origin)


def require_not_data(path: Path, *given: Data | None) -> None:
    if any(data.holds(item, path) for item in given):
        raise InputError(f"cannot write {path}: this command reads it; choose another name")


def add_hashes(info: ModelInfo, paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            info.sha256[path.name] = hashlib.file_digest(file, "sha256").hexdigest()


def note_runtime(report: Report, reference: Snapshot, runtime: Runtime) -> None:
    report.providers = runtime.settings.providers
    report.versions["onnxruntime"] = runtime.worker.call("version")
    precision = compare.precision(reference.proto)
    if precision == ir.DataType.BFLOAT16:
        report.notes.append("bfloat16 was computed in float32, so its own rounding is untested.")
    elif precision == ir.DataType.FLOAT16 and "cuda" not in report.providers:
        report.notes.append(
            "The CPU computes most float16 ops in float32; only --provider cuda tests overflow."
        )


def first(comparisons: Iterable[Comparison], verdict: Verdict) -> Comparison | None:
    return next((item for item in comparisons if item.verdict is verdict), None)


def conclude(report: Report, comparisons: list[Comparison]) -> None:
    """A failure outweighs a doubt, and a doubt any number of passes."""
    for verdict, lead in (
        (Verdict.DIFFER, "The models differ at"),
        (Verdict.INCONCLUSIVE, "Could not judge"),
    ):
        if found := first(comparisons, verdict):
            report.verdict, report.explanation = verdict, f"{lead} {found.describe()}."
            return
    outputs = [item for item in comparisons if item.scope in ("output", "shipped")]
    closest = max(outputs, key=lambda item: (item.error or 0) / (item.limit or 1))
    report.verdict = Verdict.AGREE
    report.explanation = (
        f"The models agree on {' and '.join(report.providers)}: "
        f"output error {closest.error:.2g}, limit {closest.limit:.2g}."
    )
