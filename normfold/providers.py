"""Where a model can run: each provider's engine, its options and its abilities."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

HOME = "home"
"""The CPU in normfold's own onnxruntime, whatever --python and --provider say."""


@dataclass(frozen=True)
class Engine:
    """A runtime. `runners/child/NAME_engine.py` drives it, and its Python module has that name."""

    name: str
    packages: tuple[str, ...]  # Those that may bring it.
    usual_provider: str
    can_switch_optimizer: bool
    takes_weights_folder_from: tuple[int, int] | None  # Before, only weights beside a model's file.
    reads_external_halves_from: tuple[int, int] = (0, 0)


ONNXRUNTIME = Engine("onnxruntime", ("onnxruntime", "onnxruntime-gpu"), "cpu", True, (1, 22))
_OPENVINO = Engine("openvino", ("openvino",), "openvino", False, None, (2026, 5))
ENGINES = {engine.name: engine for engine in (ONNXRUNTIME, _OPENVINO)}


@dataclass(frozen=True)
class Provider:
    """One engine on one kind of device. The defaults are those of onnxruntime's accelerators."""

    name: str
    engine: Engine = ONNXRUNTIME
    exact_options: Mapping[str, str] = field(default_factory=dict)  # For checks, not for timing.
    shipped_options: tuple[str, ...] = ()  # The user's that work only on a whole, optimized model.
    behind: str = ""  # The provider that gets what this one does not take, before the CPU does.
    falls_back: bool = True  # It leaves to the CPU what it has no kernel for.
    # It computes float32 in float16, which would hide or fake a layer's fault.
    is_half: bool = False
    is_plain_cpu: bool = False  # onnxruntime's own: it hides float16's rounding and lacks GPU ops.
    kernels: tuple[str, ...] = ("CPU",)  # The kinds that a result must keep, as targets name them.
    kept_sessions: int = 0  # How many stay open, each for all small pieces of one kind.
    fed_bytes: int = 0  # Large weights, up to which feeding them costs less than a new session.

    @property
    def address(self) -> str:
        """How a worker is told of it."""
        return f"{self.engine.name}:{self.name}"


# It keeps more sessions than there are kinds of node in a block of a transformer.
_CPU = Provider("cpu", falls_back=False, is_plain_cpu=True, kept_sessions=256)
_KNOWN = {
    "cpu": _CPU,
    HOME: _CPU,
    "cuda": Provider(
        "cuda",
        exact_options={
            "use_tf32": "0",
            "cudnn_conv_algo_search": "HEURISTIC",
            "use_ep_level_unified_stream": "1",  # One cuBLAS handle and its workspace, not two.
        },
        shipped_options=("enable_cuda_graph",),
        kernels=("CPU", "CUDA"),
        kept_sessions=32,  # A Llama needs 21. Each holds about 65 MiB of an H100.
        fed_bytes=4 << 20,  # A session opens in 2 to 4 ms, so feeding more would gain nothing.
    ),
    "qnn": Provider("qnn", is_half=True),
    "tensorrt": Provider("tensorrt", behind="cuda", kernels=("CPU", "CUDA")),
    "openvino": Provider(
        "openvino",
        _OPENVINO,
        # Checks are about the graph, so the CPU must not lower its precision on its own.
        {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"},
        falls_back=False,
        kernels=(),
    ),
}


@cache
def of(name: str) -> Provider:
    """Any name that is not known here is left to onnxruntime."""
    return _KNOWN.get(name) or Provider(name)


def for_layers(names: Sequence[str]) -> list[str]:
    """Where single layers and rewrites are checked, if whole models run on these."""
    return list(dict.fromkeys("cpu" if of(name).is_half else name for name in names))


def short_name(name: str) -> str:
    """A provider of onnxruntime keeps its full name if the short one is that of an engine."""
    short = name.lower().removesuffix("executionprovider")
    return name if short in ENGINES and name.lower() != short else short
