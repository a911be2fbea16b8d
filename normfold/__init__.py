"""Fold, fuse and verify the normalization layers of ONNX models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from normfold import testing
    from normfold.commands.bench import bench
    from normfold.commands.check import check
    from normfold.commands.folders import optimize_files
    from normfold.commands.inspect import inspect
    from normfold.commands.optimize import optimize
    from normfold.commands.record import record
    from normfold.commands.result import Result
    from normfold.errors import InputError, ParityError
    from normfold.records import Report, Verdict
    from normfold.report.files import read_report, write_report

__version__ = "0.3.0"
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
    "optimize_files",
    "read_report",
    "record",
    "testing",
    "write_report",
]

_HOMES = {
    "InputError": "errors",
    "ParityError": "errors",
    "Report": "records",
    "Result": "commands.result",
    "Verdict": "records",
    "bench": "commands.bench",
    "check": "commands.check",
    "inspect": "commands.inspect",
    "optimize": "commands.optimize",
    "optimize_files": "commands.folders",
    "read_report": "report.files",
    "record": "commands.record",
    "write_report": "report.files",
}


def __getattr__(name: str) -> Any:
    # Importing onnx takes a second, which `--help` and the runtime's process must not pay.
    if name == "testing":
        return import_module("normfold.testing")
    if name in _HOMES:
        return getattr(import_module(f"normfold.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'normfold' has no attribute {name!r}")
