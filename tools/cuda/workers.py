"""Processes that each hold one model, so that a crash or a slow compile costs only that model."""

import multiprocessing
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

_WARM_UPS = 3  # onnxruntime captures a CUDA graph within these.
_SAMPLED = 200_000  # Elements of an output, from all over it, that are compared.
_TICK = 0.05  # Seconds.


class Failure(NamedTuple):
    """Stands in for an answer."""

    reason: str


def _failure(error: Exception) -> Failure:
    return Failure(" ".join(str(error).rpartition("Status Message: ")[2].split())[:300])


def _session(path: Path, device: str, options: Mapping[str, str]) -> Any:
    settings = ort.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    provider = f"{device.upper()}ExecutionProvider"
    session = ort.InferenceSession(path, settings, [(provider, dict(options))], enable_fallback=0)
    if session.get_providers()[0] != provider:
        raise RuntimeError(f"onnxruntime cannot use {provider}")
    return session


class _Bound:
    """A session with one input, and its outputs, on the device."""

    def __init__(self, session: Any, device: str, inputs: Path) -> None:
        self._session, self._binding = session, session.io_binding()
        with np.load(inputs) as feeds:
            self._values = {
                item.name: ort.OrtValue.ortvalue_from_numpy(feeds[item.name], device, 0)
                for item in session.get_inputs()
            }
        for name, value in self._values.items():
            self._binding.bind_ortvalue_input(name, value)
        for output in session.get_outputs():
            self._binding.bind_output(output.name, device, 0)
        for _ in range(_WARM_UPS):
            self.milliseconds()

    def milliseconds(self) -> float:
        start = time.perf_counter()
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()
        return 1e3 * (time.perf_counter() - start)

    def sample(self) -> np.ndarray:
        output = self._binding.copy_outputs_to_cpu()[0].ravel()
        return output[np.random.default_rng(0).integers(output.size, size=_SAMPLED)]


class _Server:
    """What a worker can be asked, in its own process."""

    def __init__(self) -> None:
        self._bound: dict[str, _Bound] = {}

    def load(
        self, path: Path, device: str, inputs: Mapping[str, Path], is_captured: bool
    ) -> dict[str, np.ndarray | Failure]:
        """A sample of the first output for each input."""
        self.close()
        options = {"enable_cuda_graph": "1"} if is_captured else {}
        session = _session(path, device, options)
        samples: dict[str, np.ndarray | Failure] = {}
        for size, file in inputs.items():
            if is_captured and samples:  # A captured graph holds for one shape.
                session = _session(path, device, options)
            try:
                self._bound[size] = _Bound(session, device, file)
                samples[size] = self._bound[size].sample()
            except Exception as error:  # onnxruntime's exceptions share no narrower base class.
                samples[size] = _failure(error)
        return samples

    def close(self) -> None:
        self._bound.clear()

    def time(self, size: str, seconds: float) -> list[float]:
        bound = self._bound[size]
        bound.milliseconds()  # The card has just served another process.
        times, end = [bound.milliseconds()], time.perf_counter() + seconds
        while time.perf_counter() < end:
            times.append(bound.milliseconds())
        return times

    def kernels(self, size: str) -> list[tuple[str, int, float]]:
        """The name, count and microseconds of each kernel in one run, the longest first."""
        import torch

        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._bound[size].milliseconds()
        counts, spent = Counter[str](), Counter[str]()
        for event in profile.events():
            if event.device_type == torch.autograd.DeviceType.CUDA:
                counts[event.name] += 1
                spent[event.name] += event.device_time
        return [(name[:200], counts[name], round(total, 1)) for name, total in spent.most_common()]


def _serve(pipe: Any, with_torch: bool) -> None:
    if with_torch:
        import torch  # noqa: F401  # It must load its own CUDA libraries before anyone else does.
    elif "CUDAExecutionProvider" in ort.get_available_providers():
        ort.preload_dlls()
    server = _Server()
    with suppress(EOFError):
        while True:
            request, *arguments = pipe.recv()
            try:
                answer = getattr(server, request)(*arguments)
            except Exception as error:
                answer = _failure(error)
            pipe.send(answer)


class Worker:
    """One process. After any failure it is not used for another model: CUDA may be spoiled."""

    def __init__(self, with_torch: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=[theirs, with_torch], daemon=True)
        self._process.start()
        theirs.close()
        self.is_paused = False
        self.is_reusable = not with_torch  # A profiler slows all later launches.

    def send(self, *request: object) -> None:
        with suppress(OSError):  # `receive` tells of it.
            self._pipe.send(request)

    def receive(self, patience: float) -> Any:
        """The answer or a `Failure`. Time during which the process is paused does not count."""
        waited = 0.0
        try:
            while not self._pipe.poll(_TICK):
                waited += 0 if self.is_paused else _TICK
                if waited > patience:
                    self.end()
                    return Failure(f"takes over {patience:g} s")
            answer = self._pipe.recv()
        except (EOFError, OSError):
            answer = Failure("crashes")
        if isinstance(answer, Failure):
            self.is_reusable = False
        return answer

    def ask(self, *request: object, patience: float = 10) -> Any:
        self.send(*request)
        return self.receive(patience)

    def pause(self, is_paused: bool) -> None:
        self.is_paused = is_paused
        if self._process.is_alive() and self._process.pid:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGSTOP if is_paused else signal.SIGCONT)

    def end(self) -> None:
        self.is_reusable = False
        self._process.kill()


class Crew:
    """Lends workers to threads, and lets one thread at a time have the machine to itself."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lent: set[Worker] = set()
        self._idle: list[Worker] = []
        self._is_closed = False

    def borrow(self, with_torch: bool) -> Worker:
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the comparison was stopped")
            worker = self._idle.pop() if self._idle and not with_torch else Worker(with_torch)
            self._lent.add(worker)
            return worker

    def give_back(self, worker: Worker) -> None:
        if worker.is_reusable:
            worker.ask("close")
        with self._lock:
            self._lent.discard(worker)
            if worker.is_reusable:
                self._idle.append(worker)
            else:
                worker.end()

    @contextmanager
    def only(self, workers: Collection[Worker]) -> Iterator[None]:
        """Pauses all others: a launch waits for the host, so a busy CPU would spoil the times."""
        with self._lock:
            others = self._lent.difference(workers)
            for worker in others:
                worker.pause(True)
            try:
                time.sleep(_TICK)  # For the kernels that they have queued.
                yield
            finally:
                for worker in others:
                    worker.pause(False)

    def close(self) -> None:
        self._is_closed = True
        for worker in (*self._lent, *self._idle):
            worker.end()
