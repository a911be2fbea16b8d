"""The options of everything that runs a model."""

import math
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

from normfold.errors import InputError
from normfold.progress import Progress, silent
from normfold.providers import short_name

PathLike: TypeAlias = str | os.PathLike[str]
Feeds: TypeAlias = dict[str, Any]
Data: TypeAlias = PathLike | Mapping[str, Any] | Iterable[PathLike | Mapping[str, Any]]
"""A path or NAME:FILE.npy, one batch as arrays by input name, or several of either."""


class RunOptions(TypedDict, total=False):
    """The keyword arguments that mirror --inputs, --shape, --provider and the flags after them."""

    inputs: Data | None
    shape: Mapping[str, int | Sequence[int]] | str | Sequence[str] | None
    range: Mapping[str, tuple[float, float]] | str | Sequence[str] | None
    state: Mapping[str, str] | str | Sequence[str] | None
    provider: str | Sequence[str] | None
    provider_option: Mapping[str, object] | str | Sequence[str] | None
    python: PathLike | None
    seed: int
    rtol: float | None
    atol: float | None
    custom_ops: PathLike | Sequence[PathLike] | None
    report: PathLike | Sequence[PathLike] | None
    progress: Progress


class StepOptions(RunOptions, total=False):
    """With those that mirror --steps, --prompts and --tokenizer."""

    steps: int | None
    prompts: PathLike | Sequence[str] | None
    tokenizer: PathLike | None


@dataclass(frozen=True)
class Settings:
    """`RunOptions`, checked and with the defaults filled in."""

    inputs: Data | None
    shapes: dict[str, tuple[int, ...]]
    sizes: dict[str, int]
    ranges: dict[str, tuple[float, float]]
    state: dict[str, str]  # The input that an output becomes in the next step.
    providers: list[str]  # If none was named, `Runtime` fills in the default.
    provider_options: dict[str, dict[str, str]]  # By provider; "" has those that name none.
    python: str | None
    seed: int
    tolerance: tuple[float, float] | None
    custom_ops: list[str]
    reports: list[Path]
    progress: Progress
    notes: tuple[str, ...] = ()  # On what the inputs held beside inputs.

    @classmethod
    def of(cls, options: RunOptions) -> "Settings":
        if unknown := options.keys() - RunOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        providers = list(dict.fromkeys(map(short_name, listed(options.get("provider")))))
        rtol, atol, seed = options.get("rtol"), options.get("atol"), options.get("seed", 0)
        if not all(0 <= number < float("inf") for number in (rtol or 0, atol or 0, seed)):
            raise InputError("rtol, atol and seed must be finite and not negative")
        tolerance = (1e-5 if rtol is None else rtol, 1e-8 if atol is None else atol)
        libraries = [Path(library) for library in listed(options.get("custom_ops"))]
        if missing := [library for library in libraries if not library.is_file()]:
            raise InputError(f"the custom-op library {missing[0]} does not exist; check the path")
        given = _shapes(options.get("shape"))
        return cls(
            options.get("inputs"),
            {name: shape for name, shape in given.items() if isinstance(shape, tuple)},
            {name: size for name, size in given.items() if isinstance(size, int)},
            _ranges(options.get("range")),
            _links(options.get("state")),
            providers,
            _provider_options(options.get("provider_option")),
            _interpreter(options.get("python")),
            seed,
            None if rtol is None and atol is None else tolerance,
            [str(library.resolve()) for library in libraries],
            [Path(path) for path in listed(options.get("report"))],
            options.get("progress", silent),
        )


def listed(given: Any) -> list[Any]:
    """A repeatable option, given once, several times or not at all."""
    return [given] if isinstance(given, str | os.PathLike) else list(given or ())


def require_choice(option: str, value: object, choices: Iterable[str]) -> None:
    if value not in (known := list(choices)):
        raise InputError(f"unknown {option} {value!r}; choose from {', '.join(known)}")


def _interpreter(given: PathLike | None) -> str | None:
    if given is None:
        return None
    # Not resolved: a virtual environment's Python is a link, and knows its packages by its path.
    # Python 3.11 adds Windows' suffix only to a name without a folder.
    if (found := shutil.which(path := os.fspath(given)) or shutil.which(f"{path}.exe")) is None:
        raise InputError(f"--python {given} is no program; give the path of a Python interpreter")
    return str(Path(found).absolute())


def _provider_options(given: Any) -> dict[str, dict[str, str]]:
    if isinstance(given, Mapping):
        given = [f"{key}={int(v) if isinstance(v, bool) else v}" for key, v in given.items()]
    options: dict[str, dict[str, str]] = {}
    for text in listed(given):
        if not (found := re.fullmatch(r"(?:([^:=]+):)?([^:=]+)=(.*)", text, re.S)):
            raise InputError(
                f"cannot read the provider option {text!r}; write KEY=VALUE or NAME:KEY=VALUE, "
                "as in cuda:device_id=1"
            )
        own = options.setdefault(short_name(found[1] or ""), {})
        _set_once(own, found[2], found[3], "--provider-option")
    return options


def _shapes(given: Any) -> dict[str, int | tuple[int, ...]]:
    if isinstance(given, Mapping):
        return {key: size if isinstance(size, int) else tuple(size) for key, size in given.items()}
    shapes: dict[str, int | tuple[int, ...]] = {}
    for text in listed(given):
        dimension, _, size = text.rpartition("=")
        name, _, sizes = text.rpartition(":")
        lengths = re.split("[,x×]", sizes.strip("[]() "))
        if dimension and size.isdecimal():
            _set_once(shapes, dimension, int(size), "--shape")
        elif name and all(length.strip().isdecimal() for length in lengths):
            _set_once(shapes, name, tuple(map(int, lengths)), "--shape")
        else:
            raise InputError(f"cannot read the shape {text!r}; write NAME:1,3,224,224 or DIM=128")
    return shapes


def _ranges(given: Any) -> dict[str, tuple[float, float]]:
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        parts = (text.rpartition(":") for text in listed(given))
        pairs = [(name, ends.strip("[]() ").split(",")) for name, _, ends in parts]
    ranges: dict[str, tuple[float, float]] = {}
    for name, ends in pairs:
        try:
            low, high = map(float, ends)
        except ValueError:
            low = high = math.nan
        if not name or not -math.inf < low <= high < math.inf:
            raise InputError(
                f"cannot read the range of {name!r}; write NAME:LOW,HIGH, as in x:0,255"
            )
        _set_once(ranges, name, (low, high), "--range")
    return ranges


def _links(given: Any) -> dict[str, str]:
    """Names may have colons of their own, as TensorFlow's do. Then both have as many."""
    if isinstance(given, Mapping):
        return dict(given)
    links: dict[str, str] = {}
    for text in listed(given):
        parts = text.split(":")
        if len(parts) % 2 or not all(parts):
            raise InputError(f"cannot read --state {text!r}; write OUTPUT:INPUT")
        middle = len(parts) // 2
        _set_once(links, ":".join(parts[:middle]), ":".join(parts[middle:]), "--state")
    return links


def _set_once(values: dict[str, Any], name: str, value: object, flag: str) -> None:
    if values.setdefault(name, value) != value:
        raise InputError(
            f"{flag} gives '{name}' both {values[name]} and {value}; run the command once for each"
        )
