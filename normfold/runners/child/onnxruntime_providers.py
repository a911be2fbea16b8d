"""Find onnxruntime's providers, built in or installed as plugins, and what options they read."""

from __future__ import annotations

import mmap
import pkgutil
import re
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime as ort

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_ALIASES = {"directml": "dml", "tensorrtrtx": "nvtensorrtrtx"}
_PACKAGES = {
    "webgpu": "onnxruntime-ep-webgpu",
    "qnn": "onnxruntime-qnn",
    "nvtensorrtrtx": "onnxruntime-ep-nv-tensorrt-rtx",
}


class Found(NamedTuple):
    """A provider's full name, and the library of one that is a plugin."""

    name: str
    plugin: str = ""

    @property
    def is_there(self) -> bool:
        return bool(self.plugin) or self.name in ort.get_available_providers()


def _short(name: str) -> str:
    short = re.sub(r"^onnxruntime_(ep_)?|executionprovider$|[-_]", "", name.lower())
    return _ALIASES.get(short, short)


def _plugin_modules() -> dict[str, str]:
    names = (module.name for module in pkgutil.iter_modules())
    return {_short(name): name for name in names if re.match("onnxruntime_(ep_|qnn$)", name)}


@cache
def find(provider: str) -> Found:
    """CUDAExecutionProvider for cuda, and likewise for any other, whether it is there or not."""
    short = _short(provider)
    known = {_short(name): name for name in ort.get_all_providers()}
    if known.get(short) in ort.get_available_providers():
        return Found(known[short])
    if short in (modules := _plugin_modules()) and hasattr(ort, "get_ep_devices"):
        plugin = import_module(modules[short])
        return _registered(plugin.get_ep_name(), plugin.get_library_path())
    if short not in known and short not in _PACKAGES:
        choices = ", ".join(sorted({*known, *modules, *_PACKAGES}))
        raise LookupError(f"unknown provider {provider!r}; choose from {choices}")
    return Found(known.get(short, provider))


@cache
def _registered(name: str, library: str) -> Found:
    ort.register_execution_provider_library(name, library)
    return Found(name, library)


def package_of(provider: str) -> str:
    """The plugin that brings it, if one is known."""
    return _PACKAGES.get(_short(provider), "")


def device_of(plugin: Found, number: int) -> Any:
    """Those that are no CPU come first."""
    own = [device for device in ort.get_ep_devices() if device.ep_name == plugin.name]
    own.sort(key=lambda device: device.device.type == ort.OrtHardwareDeviceType.CPU)
    if number >= len(own):
        raise RuntimeError(f"{plugin.name} finds {len(own)} devices here")
    return own[number]


def unread(found: Found, keys: Iterable[str]) -> list[str]:
    """Many providers ignore a key that they do not know. None reads one that its code lacks."""
    libraries = [Path(found.plugin)] if found.plugin else _own_libraries(found)
    return [key for key in keys if not any(_holds(path, key) for path in libraries)]


def _own_libraries(found: Found) -> list[Path]:
    files = Path(ort.__file__).with_name("capi").glob("*onnxruntime*")
    return [] if found.name == CPU else [path for path in files if path.suffix != ".py"]


def _holds(library: Path, key: str) -> bool:
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as code:
        return code.find(key.encode() + b"\0") >= 0
