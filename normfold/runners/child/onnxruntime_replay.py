"""Run a session that captures CUDA graphs, which read and write at fixed addresses."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import onnxruntime as ort


class _Captured(NamedTuple):
    """One graph, and the buffers that it was captured with."""

    options: Any
    binding: Any
    inputs: dict[str, Any]


class Replays:
    """Has a graph of its own for each set of shapes."""

    def __init__(self, session: Any, device: int) -> None:
        self._session, self._device = session, device
        self._graphs: dict[Hashable, _Captured] = {}

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        self.call(feeds)()
        return list(self._graph(feeds).binding.copy_outputs_to_cpu())

    def call(self, feeds: dict[str, Any]) -> Callable[[], None]:
        """Copies the inputs to the device, and returns what replays the graph."""
        graph = self._graph(feeds)
        for name, value in graph.inputs.items():
            value.update_inplace(feeds[name].copy(order="C"))

        def replay() -> None:
            self._session.run_with_iobinding(graph.binding, graph.options)
            graph.binding.synchronize_outputs()

        return replay

    def _graph(self, feeds: dict[str, Any]) -> _Captured:
        shapes = frozenset((name, array.shape) for name, array in feeds.items())
        if shapes not in self._graphs:
            options, binding, inputs = ort.RunOptions(), self._session.io_binding(), {}
            options.add_run_config_entry("gpu_graph_id", str(len(self._graphs)))
            for name, array in feeds.items():
                inputs[name] = ort.OrtValue.ortvalue_from_numpy(array, "cuda", self._device)
                binding.bind_ortvalue_input(name, inputs[name])
            for output in self._session.get_outputs():
                binding.bind_output(output.name, "cuda", self._device)
            self._graphs[shapes] = _Captured(options, binding, inputs)
        return self._graphs[shapes]
