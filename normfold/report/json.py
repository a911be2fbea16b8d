"""A report as JSON, and back. docs/report.schema.json describes the format."""

import dataclasses
import json
import math
import types
from typing import Any, get_args, get_origin, get_type_hints

from normfold.records import FORMAT_VERSION, Report


def render(report: Report) -> str:
    fields = {"format_version": FORMAT_VERSION} | dataclasses.asdict(report)
    return json.dumps(_strict(fields), indent=1, allow_nan=False) + "\n"


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def parse(content: bytes) -> Report:
    fields = json.loads(content)
    if (version := fields["format_version"]) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"its format version is {version!r}, and this release reads up to {FORMAT_VERSION}"
        )
    report: Report = _built(Report, fields)  # Each version only adds fields, which have defaults.
    return report


def _built(kind: Any, value: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _built(arguments[0], value)
    if origin is list:
        return [_built(arguments[0], item) for item in value]
    if origin is dict:
        return {key: _built(arguments[1], item) for key, item in value.items()}
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        hints = get_type_hints(kind)
        given = (item for item in value.items() if item[0] != "format_version")
        return kind(**{name: _built(hints[name], item) for name, item in given})
    return kind(value)
