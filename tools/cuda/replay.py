"""Time small models on a GPU. Many processes load them at once, and then time them in turn."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import onnx
import onnxruntime as ort

from normfold.io.tensors import Array
from tools.cuda import machine
from tools.forms.graphs import Graph

_ROUNDS = 15
_PER_LANE = 4  # Sessions that are open at once. The largest take a gigabyte on the card.
_PATIENCE = 30  # Seconds. cuDNN may compile a kernel for a Conv.


class Trial(NamedTuple):
    """A model that does the same work `copies` times, and options for the provider."""

    model: onnx.ModelProto
    feeds: Mapping[str, Array]
    copies: int
    options: Mapping[str, str]


Job = Callable[[], Trial]
"""It is pickled, and called in another process."""


class _Loaded:
    """A session with its inputs and outputs on the device, and its CUDA graph captured."""

    def __init__(self, trial: Trial) -> None:
        settings = ort.SessionOptions()
        settings.log_severity_level, settings.intra_op_num_threads = 4, 1
        # Or it would fuse primitives, and merge the copies.
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        provider = "CUDAExecutionProvider", {"enable_cuda_graph": "1", **trial.options}
        model, self.copies = trial.model.SerializeToString(), trial.copies
        self._session = ort.InferenceSession(model, settings, [provider], enable_fallback=0)
        results = {output.name for output in trial.model.graph.output}
        for part in self._session.get_provider_graph_assignment_info():
            if part.ep_name != provider[0] and results & {node.name for node in part.get_nodes()}:
                raise RuntimeError("runs on the CPU")
        self._binding = self._session.io_binding()
        self._inputs = {
            name: ort.OrtValue.ortvalue_from_numpy(array, "cuda", 0)
            for name, array in trial.feeds.items()
        }
        for name, value in self._inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        for output in self._session.get_outputs():
            self._binding.bind_output(output.name, "cuda", 0)
        for _ in range(3):
            self.seconds()

    def seconds(self) -> float:
        start = time.perf_counter()
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()
        return time.perf_counter() - start


def with_idle_node(model: onnx.ModelProto) -> onnx.ModelProto:
    """With the one tiny kernel of the model whose time is subtracted. A graph cannot be empty."""
    graph = model.graph
    graph.initializer.append(onnx.helper.make_tensor("idle", onnx.TensorProto.FLOAT, [1], [1]))
    graph.node.append(onnx.helper.make_node("Neg", ["idle"], ["idle/negated"]))
    graph.output.append(onnx.ValueInfoProto(name="idle/negated"))
    return model


def _microseconds(loaded: _Loaded, idle: _Loaded) -> float:
    """For one copy, less what a replay costs by itself."""
    pairs = [(loaded.seconds(), idle.seconds()) for _ in range(2 + _ROUNDS)][2:]
    whole, overhead = map(statistics.median, zip(*pairs))
    return 1e6 * (whole - overhead) / loaded.copies


def _serve(pipe: Any) -> None:
    """Loads each job that it is sent, and at a None times and closes them all."""
    ort.preload_dlls()
    idle = _Loaded(Trial(with_idle_node(Graph("float32").model([])), {}, 1, {}))
    waiting: list[_Loaded] = []
    while True:
        if (job := pipe.recv()) is None:
            times = [_microseconds(loaded, idle) for loaded in waiting]
            waiting.clear()
            pipe.send(times)
            continue
        try:
            waiting.append(_Loaded(job()))
            pipe.send("")
        except Exception as error:  # onnxruntime's exceptions share no narrower base class.
            idle.seconds()  # Ends this process if the failure has spoiled CUDA for it.
            pipe.send(machine.reason(error))


class _Lane:
    """One process, and the places of the jobs that it holds."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=[theirs], daemon=True)
        self.process.start()
        theirs.close()
        self.held: list[int] = []
        self.is_lost = False

    def fileno(self) -> int:
        return self.pipe.fileno()

    def send(self, job: Job | None) -> None:
        try:
            self.pipe.send(job)
        except OSError:
            self.is_lost = True

    def receive(self, patience: float) -> Any:
        """None if it has died, or takes too long."""
        try:
            if not self.is_lost and self.pipe.poll(patience):
                return self.pipe.recv()
        except (EOFError, OSError):
            pass
        self.is_lost = True
        self.process.kill()
        return None


def timed(jobs: Sequence[Job], processes: int) -> Iterator[dict[int, float | str]]:
    """Some at a time, by their places: microseconds, or why not. Those that are lost are absent."""
    lanes = [_Lane() for _ in range(processes)]
    step = processes * _PER_LANE
    try:
        for start in range(0, len(jobs), step):
            lanes = [_Lane() if lane.is_lost else lane for lane in lanes]
            for lane in lanes:
                lane.send(None)
                if lane.receive(_PATIENCE) is None:
                    raise RuntimeError("a process cannot replay a CUDA graph of one node")
            found = _load(lanes, list(enumerate(jobs))[start : start + step])
            for lane in lanes:
                lane.send(None)
                found.update(zip(lane.held, lane.receive(_PATIENCE) or ()))
                lane.held.clear()
            yield found
    finally:
        for lane in lanes:
            lane.process.kill()


def _load(lanes: list[_Lane], jobs: list[tuple[int, Job]]) -> dict[int, float | str]:
    """Gives each job to the next free lane. Returns the refusals."""
    refused: dict[int, float | str] = {}
    free, busy = list(lanes), dict[Any, int]()
    while busy or (jobs and free):
        while jobs and free:
            lane, (place, job) = free.pop(), jobs.pop(0)
            lane.send(job)
            busy[lane] = place
        for lane in wait(list(busy), _PATIENCE) or list(busy):
            place, refusal = busy.pop(lane), lane.receive(0)
            if refusal == "":
                lane.held.append(place)
            else:
                refused[place] = refusal or f"crashes, or takes over {_PATIENCE} s to load"
            if not lane.is_lost:
                free.append(lane)
    return refused
