"""Sessions of OpenVINO itself, on the CPU. Its optimizer cannot be turned off."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np


@cache
def _openvino() -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Or the import reports home.
    import openvino

    return openvino


@cache
def _core() -> Any:
    return _openvino().Core()


def version() -> str:
    return str(_openvino().get_version()).partition("-")[0]


def why_not(provider: str, trial: bytes, **options: Any) -> str | None:
    try:
        Session(trial, provider, outputs=["y"], **options).run(
            {"x": np.ones((1, 1, 4, 4), np.float32)}
        )
    except Exception as error:  # An ImportError, or whatever its plugins raise.
        advice = (
            "install normfold's `openvino` extra, or name with --python an environment that has it"
        )
        return f"OpenVINO is not available: {error}\n{advice}"
    return None


def unknown_options(provider: str, keys: Sequence[str]) -> list[str]:
    return [key for key in keys if key not in _core().get_property("CPU", "SUPPORTED_PROPERTIES")]


def device(provider: str, settings: dict[str, str]) -> str:
    return str(_core().get_property("CPU", "FULL_DEVICE_NAME")).strip()


class Session:
    """A compiled model. It takes the `outputs`' names, as OpenVINO does not keep them all."""

    def __init__(
        self,
        model: bytes | str,
        provider: str,
        *,
        outputs: Sequence[str],
        settings: dict[str, str] | None = None,
        threads: int = 0,
        **ignored: Any,
    ) -> None:
        known = _core().get_property("CPU", "SUPPORTED_PROPERTIES")
        config = {key: value for key, value in (settings or {}).items() if key in known}
        config |= {"INFERENCE_NUM_THREADS": str(threads)} if threads else {}
        compiled = _core().compile_model(_core().read_model(model), "CPU", config)
        self._request, self._outputs = compiled.create_infer_request(), outputs
        self._inputs = [port.get_names() for port in compiled.inputs]

    def close(self) -> None:
        del self._request

    def _by_position(self, feeds: dict[str, Any]) -> dict[int, Any]:
        """OpenVINO drops inputs that nothing reads."""
        return {
            i: feeds[name] for i, names in enumerate(self._inputs) for name in names & feeds.keys()
        }

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        results = self._request.infer(self._by_position(feeds))
        return {name: np.array(results[index]) for index, name in enumerate(self._outputs)}

    def placement(self) -> tuple[list[str], ...]:
        return ()  # It has no fallback.

    def timed_call(self, feeds: dict[str, Any], bfloat16: Sequence[str]) -> Callable[[], object]:
        openvino, given = _openvino(), dict(feeds)
        for name in bfloat16:
            given[name] = openvino.Tensor(feeds[name], list(feeds[name].shape), openvino.Type.bf16)
        return partial(
            self._request.infer, self._by_position(given), share_inputs=True, share_outputs=True
        )
