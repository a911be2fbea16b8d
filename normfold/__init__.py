"""Fold, fuse and verify the normalization layers of ONNX models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from normfold import testing
    from normfold.errors import InputError, ParityError
    from normfold.pipeline.bench import bench
    from normfold.pipeline.check import check
    from normfold.pipeline.inspect import inspect
    from normfold.pipeline.optimize import optimize
    from normfold.pipeline.result import Result
    from normfold.records import Report, Verdict
    from normfold.report.files import read_report, write_report

__version__ = "0.2.0"
__all__ = [
    "InputError",
    "ParityError",
    "Report",
    "Result",
    "Verdict",
    "bench",
    "check",
    "inspect",
    "optimize",
    "read_report",
    "testing",
    "write_report",
]

_HOMES = {
    "InputError": "errors",
    "ParityError": "errors",
    "Report": "records",
    "Result": "pipeline.result",
    "Verdict": "records",
    "bench": "pipeline.bench",
    "check": "pipeline.check",
    "inspect": "pipeline.inspect",
    "optimize": "pipeline.optimize",
    "read_report": "report.files",
    "write_report": "report.files",
}


def __getattr__(name: str) -> Any:
    # Importing onnx takes a second, which `--help` and the runtime's process must not pay.
    if name == "testing":
        return import_module("normfold.testing")
    if name in _HOMES:
        return getattr(import_module(f"normfold.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'normfold' has no attribute {name!r}")
