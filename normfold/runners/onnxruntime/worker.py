"""What the child process does with onnxruntime, whose crashes and memory are thus not ours."""

import time
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import numpy as np
import onnxruntime as ort

_NAMES = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
_EXACT_CUDA = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
_SAMPLED_ELEMENTS = 256  # Enough to tell any two activations of a model apart.
_REINSTALL = (
    "run `pip uninstall -y onnxruntime onnxruntime-gpu`, "
    'then `pip install "onnxruntime-gpu[cuda,cudnn]"`'
)


def cuda_advice(available: Sequence[str], installed: Sequence[str]) -> str:
    """Why there is no CUDA session, and how to get one."""
    if {"onnxruntime", "onnxruntime-gpu"} <= set(installed):
        cause = "onnxruntime and onnxruntime-gpu are both installed and have overwritten each other"
    elif _NAMES["cuda"] not in available:
        cause = "the installed onnxruntime is built without CUDA"
    else:
        cause = "onnxruntime-gpu found no GPU, driver or CUDA libraries (see `nvidia-smi`)"
    return f"CUDA is not available: {cause}; {_REINSTALL}"


def _share_new_arena(limit: int) -> None:
    """Only the arena that onnxruntime shares between sessions can be given a limit."""
    cpu = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    ort.create_and_register_allocator(cpu, ort.OrtArenaCfg({"max_mem": limit}))


class Server:
    """Its methods are the calls that the parent can make."""

    def __init__(self) -> None:
        self._sessions: dict[int, Any] = {}
        self._budgeted: set[int] = set()

    def version(self) -> str:
        return str(ort.__version__)

    def why_no_cuda(self, trivial_model: bytes) -> str | None:
        available = ort.get_available_providers()
        if _NAMES["cuda"] in available:
            try:
                ort.preload_dlls()
                self.open(-1, trivial_model, provider="cuda")
                return None
            except Exception:  # Any failure here means the same to the user.
                pass
        installed = [str(package.name).replace("_", "-") for package in metadata.distributions()]
        return cuda_advice(available, installed)

    def open(
        self,
        key: int,
        model: bytes,
        *,
        provider: str = "cpu",
        folder: str = "",
        optimized: bool = False,
        timed: bool = False,
        threads: int = 0,
        custom_ops: Sequence[str] = (),
        dump: str = "",
        budget: int = 0,
    ) -> tuple[float, list[str]]:
        """Returns the seconds it took, and the ops that a CUDA session leaves to the CPU.

        With a `budget`, a run fails as soon as it wants more than that many bytes on the CPU.
        """
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = threads
        config = {"session.model_external_initializers_file_folder_path": folder} if folder else {}
        if not optimized:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if not timed:  # Weights stay mapped instead of being copied.
            config["session.disable_prepacking"] = "1"
        if not timed or threads != 1:  # An idle session must not spin on the other's cores.
            config["session.force_spinning_stop"] = "1"
        if dump:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
            options.optimized_model_filepath = dump
            config["session.optimized_model_external_initializers_file_name"] = "weights"
        if budget:
            _share_new_arena(budget)
            self._budgeted.add(key)
            config["session.use_env_allocators"] = "1"
        if provider == "cuda":
            config["session.record_ep_graph_assignment_info"] = "1"
        for name, value in config.items():
            options.add_session_config_entry(name, value)
        for library in custom_ops:
            options.register_custom_ops_library(library)
        wanted = (_NAMES[provider], _EXACT_CUDA if provider == "cuda" and not timed else {})
        start = time.perf_counter()
        session = ort.InferenceSession(model, options, [wanted], enable_fallback=0)
        seconds = time.perf_counter() - start
        session.disable_fallback()
        if session.get_providers()[0] != _NAMES[provider]:
            raise RuntimeError(f"it made a {session.get_providers()[0]} session, not {provider}")
        self._sessions[key] = session
        parts = session.get_provider_graph_assignment_info() if provider == "cuda" else ()
        on_cpu = [part for part in parts if part.ep_name == _NAMES["cpu"]]
        return seconds, [node.op_type for part in on_cpu for node in part.get_nodes()]

    def close(self, key: int) -> None:
        self._sessions.pop(key, None)
        if key in self._budgeted:
            self._budgeted.remove(key)
            _share_new_arena(1)  # Or the last arena would keep its memory.

    def run(
        self,
        key: int,
        feeds: dict[str, Any],
        sampled: Sequence[str] = (),
        whole: Sequence[str] = (),
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """All outputs, less those only `sampled`; and for those, the shape and some elements."""
        session = self._sessions[key]
        names = [output.name for output in session.get_outputs()]
        outputs = dict(zip(names, session.run(None, feeds)))
        samples = {}
        for name in sampled:
            array = outputs[name] if name in whole else outputs.pop(name)
            if isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.size:
                places = np.random.default_rng(0).integers(array.size, size=_SAMPLED_ELEMENTS)
                samples[name] = (array.shape, array.reshape(-1)[places])
        return outputs, samples

    def run_once(
        self, model: bytes, samples: Sequence[dict[str, Any]], **options: Any
    ) -> list[dict[str, Any]]:
        try:
            self.open(-1, model, **options)
            return [self.run(-1, feeds)[0] for feeds in samples]
        finally:
            self.close(-1)

    def time(
        self, keys: Sequence[int], feeds: dict[str, Any], provider: str, seconds: float
    ) -> list[list[float]]:
        """Latencies of each session, from rounds that start with each in turn."""
        runs = [self._runner(self._sessions[key], feeds, provider) for key in keys]
        for run in runs * 2:
            run()
        latencies: list[list[float]] = [[] for _ in runs]
        deadline = time.perf_counter() + seconds
        while (rounds := len(latencies[0])) < 4 or time.perf_counter() < deadline:
            for turn in range(len(runs)):
                index = (rounds + turn) % len(runs)
                start = time.perf_counter()
                runs[index]()
                latencies[index].append(time.perf_counter() - start)
        return latencies

    @staticmethod
    def _runner(session: Any, feeds: dict[str, Any], provider: str) -> Any:
        if provider == "cpu":
            return lambda: session.run(None, feeds)
        binding = session.io_binding()
        for name, array in feeds.items():
            binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array, "cuda", 0))
        binding.synchronize_inputs()

        def run() -> None:
            for output in session.get_outputs():  # Anew each time, as shapes may depend on data.
                binding.bind_output(output.name, "cuda", 0)
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()

        return run
