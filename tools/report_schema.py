"""Write docs/report.schema.json from the records in normfold/records.py."""

import dataclasses
import enum
import inspect
import json
import types
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from normfold.records import FORMAT_VERSION, Report

_PLAIN = {
    str: {"type": "string"},
    int: {"type": "integer"},
    bool: {"type": "boolean"},
    float: {"$ref": "#/$defs/number"},
    types.NoneType: {"type": "null"},
}


def _described(kind: Any, *, is_root: bool = False) -> dict[str, Any]:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Report and not is_root:
        return {"$ref": "#"}
    if origin is types.UnionType:
        return {"anyOf": [_described(item) for item in arguments]}
    if origin is list:
        return {"type": "array", "items": _described(arguments[0])}
    if origin is dict:
        return {"type": "object", "additionalProperties": _described(arguments[1])}
    if dataclasses.is_dataclass(kind):
        fields = {name: _described(hint) for name, hint in get_type_hints(kind).items()}
        about = " ".join(inspect.getdoc(kind).split())
        return {"description": about, "type": "object", "properties": fields, "required": [*fields]}
    return {"enum": [item.value for item in kind]} if issubclass(kind, enum.Enum) else _PLAIN[kind]


def schema() -> dict[str, Any]:
    whole = _described(Report, is_root=True)
    whole["properties"]["format_version"] = {"const": FORMAT_VERSION}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "normfold report",
        **whole,
        "$defs": {"number": {"anyOf": [{"type": "number"}, {"enum": ["nan", "inf", "-inf"]}]}},
    }


if __name__ == "__main__":
    path = Path(__file__).parent.parent / "docs" / "report.schema.json"
    path.write_text(json.dumps(schema(), indent=1) + "\n")
