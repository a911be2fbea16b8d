"""Sessions of onnxruntime, on any of its execution providers."""

from __future__ import annotations

import ctypes
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnxruntime as ort

from . import onnxruntime_providers as providers
from .onnxruntime_providers import CPU, CUDA
from .onnxruntime_replay import Replays

_ON_NVIDIA = CUDA, "TensorrtExecutionProvider"
_BFLOAT16 = 16  # Its number among ONNX's types.
_OWN_ENVIRONMENT = (
    'install "onnxruntime-gpu[cuda,cudnn]" alone in an environment of its own, '
    "and name its Python with --python"
)


def version() -> str:
    return str(ort.__version__)


def why_not(provider: str, trial: bytes, **options: Any) -> str | None:
    found = providers.find(provider)
    name = found.name
    label = name.removesuffix("ExecutionProvider")
    if not found.is_there:
        installed = [
            str(item.metadata["Name"]).replace("_", "-") for item in metadata.distributions()
        ]
        return absence(label, installed)
    with _captured_log() as log:
        try:
            session = Session(trial, provider, verbose=True, **options)
            session.run({"x": np.ones((1, 1, 4, 4), np.float32)})
            return None
        except Exception as error:  # The cause may be in the error or only in the log.
            log.seek(0)
            said = re.sub(
                r"\x1b\[[\d;]*m|\d{4}-\S+ \S+ \[[^\]]*\]|\[with [^\]]*\]",
                "",
                log.read().replace(b"\0", b"").decode("utf-8", "replace"),  # UTF-16 on Windows.
            )
            advice = (
                "see `nvidia-smi`, and " + _OWN_ENVIRONMENT
                if name == CUDA
                else "check its libraries, and whether it needs a --provider-option"
            )
            return f"{label} does not run: {said.strip() or error}\n{advice}"


def unknown_options(provider: str, keys: Sequence[str]) -> list[str]:
    """CUDA and TensorRT refuse such a key themselves, as they open a session."""
    found = providers.find(provider)
    return providers.unread(found, keys) if found.is_there and found.name not in _ON_NVIDIA else []


def absence(label: str, installed: Sequence[str]) -> str:
    """Why this onnxruntime has no such provider, and how to get one."""
    cause = f"this onnxruntime is built without {label}"
    if {"onnxruntime", "onnxruntime-gpu"} <= set(installed):
        cause = "onnxruntime and onnxruntime-gpu are both installed and have overwritten each other"
    advice = (
        _OWN_ENVIRONMENT if label == "CUDA" else "name with --python an environment that has it"
    )
    if package := providers.package_of(label):
        advice = f"install {package} beside onnxruntime 1.23 or later"
    return f"{label} is not available: {cause}\n{advice}"


@contextmanager
def _captured_log() -> Iterator[IO[bytes]]:
    saved = os.dup(2)
    with tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(saved, 2)
            os.close(saved)


def device(provider: str, settings: dict[str, str]) -> str:
    """The name of the GPU, where CUDA's runtime library gives one."""
    on_nvidia, number = providers.find(provider).name in _ON_NVIDIA, _device_number(settings)
    for library in ("libcudart.so.{}", "cudart64_{}.dll") if on_nvidia else ():
        for major in ("13", "12", "11.0", "110"):
            with suppress(OSError, AttributeError):
                # Whatever its size in this version, the structure starts with the name.
                properties = ctypes.create_string_buffer(1 << 14)
                if not ctypes.CDLL(library.format(major)).cudaGetDeviceProperties(
                    properties, number
                ):
                    return properties.value.decode("utf-8", "replace")
    return ""


def _device_number(settings: dict[str, str]) -> int:
    return int(settings.get("device_id", 0))


@cache
def _load_nvidia_libraries() -> None:
    """Those that pip installed. Every process needs this, also one started after a crash."""
    if hasattr(ort, "preload_dlls"):  # From 1.21 on.
        ort.preload_dlls()


def _share_new_arena(limit: int) -> None:
    """Only the arena that onnxruntime shares between sessions can be given a limit."""
    arena = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    cpu = ort.OrtMemoryInfo("Cpu", arena, 0, ort.OrtMemType.DEFAULT)
    try:
        ort.create_and_register_allocator(cpu, ort.OrtArenaCfg({"max_mem": limit}))
    except RuntimeError as error:  # Old releases keep the first arena, and so its limit.
        if "already been registered" not in str(error):
            raise


class Session:
    """A model on one provider, and never silently on another.

    With a `budget`, a run fails as soon as it wants more than that many bytes on the CPU. The
    provider `behind`, with its settings, gets the nodes that this one does not take.
    """

    def __init__(
        self,
        model: bytes | str,
        provider: str,
        *,
        outputs: Sequence[str] = (),
        settings: dict[str, str] | None = None,
        behind: tuple[str, dict[str, str]] | None = None,
        folder: str = "",
        optimized: bool = False,
        timed: bool = False,
        runs_often: bool = False,
        threads: int = 0,
        arena: bool = True,
        custom_ops: Sequence[str] = (),
        dump: str = "",
        budget: int = 0,
        verbose: bool = False,
        profile: str = "",
    ) -> None:
        found, settings = providers.find(provider), settings or {}
        self._name, self._budget, self._device = found.name, budget, _device_number(settings)
        options = ort.SessionOptions()
        options.log_severity_level = 3 if verbose else 4
        options.intra_op_num_threads = threads
        options.enable_cpu_mem_arena = arena
        config = {"session.model_external_initializers_file_folder_path": folder} if folder else {}
        if not optimized:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Weights then stay mapped instead of being copied. Other providers' kernels need the step.
        if not (timed or runs_often) and self._name == CPU:
            config["session.disable_prepacking"] = "1"
        # An idle session must not spin on the other's cores.
        if not runs_often and (not timed or threads != 1):
            config["session.force_spinning_stop"] = "1"
        if not timed and self._name != CPU:  # Its threads have next to no work.
            config["session.intra_op.allow_spinning"] = "0"
        if dump:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
            options.optimized_model_filepath = dump
            config["session.optimized_model_external_initializers_file_name"] = "weights"
        if budget:
            _share_new_arena(budget)
            config["session.use_env_allocators"] = "1"
        if self._name != CPU:
            if self._name in _ON_NVIDIA:
                _load_nvidia_libraries()
            config["session.record_ep_graph_assignment_info"] = "1"
            if profile and not hasattr(ort.InferenceSession, "get_provider_graph_assignment_info"):
                options.enable_profiling, options.profile_file_prefix = True, profile
        for key, value in config.items():
            options.add_session_config_entry(key, value)
        for library in custom_ops:
            options.register_custom_ops_library(library)
        wanted = [] if found.plugin else [(self._name, settings)]
        if found.plugin:
            options.add_provider_for_devices([providers.device_of(found, self._device)], settings)
        if behind is not None:
            wanted.append((providers.find(behind[0]).name, behind[1]))
        self._session = ort.InferenceSession(model, options, wanted or None, enable_fallback=0)
        self._session.disable_fallback()
        if (made := self._session.get_providers()[0]) != self._name:
            raise RuntimeError(f"it made a {made} session, not {provider}")
        captures = self._name == CUDA and settings.get("enable_cuda_graph", "0") in (
            "1",
            "true",
            "True",
        )
        self._replays = Replays(self._session, self._device) if captures else None

    def close(self) -> None:
        del self._replays, self._session
        if self._budget:
            _share_new_arena(1)  # Or the last arena would keep its memory.

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        names = [output.name for output in self._session.get_outputs()]
        results = self._replays.run(feeds) if self._replays else self._session.run(None, feeds)
        return dict(zip(names, results))

    def placement(self) -> tuple[list[str], ...]:
        if hasattr(self._session, "get_provider_graph_assignment_info"):
            parts = self._session.get_provider_graph_assignment_info()
            placed = [(part.ep_name, node.op_type) for part in parts for node in part.get_nodes()]
        else:  # Before 1.24, only the profile of a run tells.
            events = json.loads(Path(self._session.end_profiling()).read_bytes())
            kernels = {e["name"]: e["args"] for e in events if "provider" in e.get("args", ())}
            placed = [(kernel["provider"], kernel["op_name"]) for kernel in kernels.values()]
        on_device, on_cpu, behind = list[str](), list[str](), list[str]()
        for name, op in placed:
            if not op.startswith("Memcpy"):
                {self._name: on_device, CPU: on_cpu}.get(name, behind).append(op)
        return on_device, on_cpu, behind

    def timed_call(self, feeds: dict[str, Any], bfloat16: Sequence[str]) -> Callable[[], object]:
        """One run. On CUDA, tensors stay on the device, and the run ends only when it is done."""
        if self._replays is not None:
            return self._replays.call(feeds)
        session = self._session
        kinds = [item.type for item in (*session.get_inputs(), *session.get_outputs())]
        are_tensors = all(kind.startswith("tensor") and "string" not in kind for kind in kinds)
        if not are_tensors or (self._name != CUDA and "tensor(bfloat16)" not in kinds):
            return partial(session.run, None, feeds)
        binding = session.io_binding()
        place = ("cuda", self._device) if self._name == CUDA else ("cpu", 0)
        values = {
            name: ort.OrtValue.ortvalue_from_numpy(array, *place) for name, array in feeds.items()
        }
        for name, value in values.items():
            if name in bfloat16:
                binding.bind_input(name, *place, _BFLOAT16, value.shape(), value.data_ptr())
            else:
                binding.bind_ortvalue_input(name, value)
        binding.synchronize_inputs()

        def run(kept_alive: object = values) -> None:
            for output in session.get_outputs():  # Anew each time, as shapes may depend on data.
                binding.bind_output(output.name, *place)
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()

        return run
