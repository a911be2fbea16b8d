"""The small file beside recorded outputs: their limits, and what was run and written."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from normfold.errors import InputError
from normfold.inputs import data_sets
from normfold.runners.recorded import Extra, Limits

NAME = "normfold.json"
FORMAT_VERSION = 2  # Every later release must read all earlier versions.


@dataclass
class AboutSteps:
    """The input that each output of a state becomes, and the limit of each other output."""

    state: dict[str, str] = field(default_factory=dict)
    limits: dict[str, float] = field(default_factory=dict)
    has_text: bool = False


@dataclass
class About:
    """What is known of recorded outputs. For a model zoo's, that is nothing."""

    limits: dict[str, Limits] = field(default_factory=dict)
    seed: int | None = None
    provider: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    model: dict[str, str] = field(default_factory=dict)  # The SHA-256 of each of its files.
    steps: AboutSteps = field(default_factory=AboutSteps)


@dataclass
class Manifest:
    """`sets` has the SHA-256 of each file by data set; None in format 1, which kept none."""

    about: About
    sets: dict[str, dict[str, str] | None]
    extras: dict[str, Extra] = field(default_factory=dict)  # By data set.
    is_unchanged: bool = True


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read(path: Path) -> Manifest:
    try:
        return _parsed(json.loads(path.read_bytes()), path.parent)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"cannot read {path}: {cause}; restore it, or record into another folder"
        ) from None


def is_unchanged(path: Path) -> bool:
    return read(path).is_unchanged


def _parsed(fields: dict[str, Any], folder: Path) -> Manifest:
    if (version := fields["format_version"]) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"its format version is {version!r}, and this release reads up to {FORMAT_VERSION}"
        )
    about = About(
        {name: _limits(name, item) for name, item in fields["outputs"].items()},
        abs(int(fields["seed"])),
        str(fields["provider"]),
        {str(k): str(v) for k, v in fields["versions"].items()},
        {str(k): str(v) for k, v in fields["model_sha256"].items()},
    )
    if steps := fields.get("steps"):
        links = {str(output): str(name) for output, name in steps["state"].items()}
        limits = {name: _limit(name, limit) for name, limit in steps["limits"].items()}
        about.steps = AboutSteps(links, limits, bool(steps["has_text"]))
    if version == 1:  # It only counted its sets. One more than are there shows that some are lost.
        count = min(int(fields["sets"]), len(data_sets.sets_in(folder)) + 1)
        return Manifest(about, {f"{data_sets.PREFIX}{n}": None for n in range(count)})
    sets = {name: dict(hashes) for name, hashes in fields["sets"].items()}
    if not all(name.removeprefix(data_sets.PREFIX).isdecimal() for name in sets):
        raise ValueError(f"its sets must be named {data_sets.PREFIX}N")
    extras = {name: _extra(name, item) for name, item in fields.get("extra_sets", {}).items()}
    return Manifest(about, dict(sets), extras, fields.pop("seal", None) == _seal(fields))


def _limits(name: str, item: dict[str, Any]) -> Limits:
    return Limits(_limit(name, item["limit"]), _limit(name, item["limit_as_shipped"]))


def _limit(name: str, given: Any) -> float:
    if not 0 <= float(given) < math.inf:
        raise ValueError(f"the limits of '{name}' must be finite and not negative")
    return float(given)


def _extra(name: str, item: dict[str, Any]) -> Extra:
    extra = Extra(str(item["kind"]), float(item["widening"]))
    if not 1 <= extra.widening < math.inf:
        raise ValueError(f"the widening of {name} must be finite and at least 1")
    return extra


def encoded(manifest: Manifest) -> bytes:
    about = manifest.about
    fields = {
        "format_version": FORMAT_VERSION,
        "seed": about.seed,
        "provider": about.provider,
        "versions": about.versions,
        "model_sha256": about.model,
        "outputs": {
            name: {"limit": limits.plain, "limit_as_shipped": limits.shipped}
            for name, limits in about.limits.items()
        },
        "sets": manifest.sets,
        "extra_sets": {name: extra._asdict() for name, extra in manifest.extras.items()},
    }
    fields |= {"steps": asdict(about.steps)} if about.steps.limits else {}
    return (json.dumps(fields | {"seal": _seal(fields)}, indent=1, allow_nan=False) + "\n").encode()


def _seal(fields: dict[str, Any]) -> str:
    """Of the values, so that an editor's or a formatter's layout changes nothing."""
    return sha256(json.dumps(fields, sort_keys=True).encode())
