"""Takes calls on standard input, and answers each on standard output."""

from __future__ import annotations

import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Sequence
from importlib import import_module, util
from typing import IO, Any

import numpy as np

from . import channel
from .carrying import Carrier

_SAMPLED_ELEMENTS = 256  # Enough to tell any two activations of a model apart.


def sampled_places(size: int) -> Any:
    # NumPy promises the same numbers in every version only for this generator.
    return np.random.RandomState(0).randint(size, size=_SAMPLED_ELEMENTS, dtype=np.int64)


def _engine(provider: str) -> Any:
    """The module for ENGINE:NAME. It has a class `Session`, and what the `Server` asks for."""
    return import_module(f".{provider.partition(':')[0]}_engine", __package__)


def _name(provider: str) -> str:
    return provider.partition(":")[2]


class Server:
    """Its methods are the calls that the parent can make."""

    def __init__(self) -> None:
        self._sessions: dict[int, Any] = {}
        self._carriers: dict[int, Carrier] = {}
        self._kept: dict[str, dict[bytes, Any]] = {}  # For each provider, the stalest first.

    def has(self, package: str) -> bool:
        return util.find_spec(package) is not None

    def version(self, provider: str) -> str:
        return str(_engine(provider).version())

    def why_not(self, provider: str, trial: bytes, **options: Any) -> str | None:
        """What keeps the provider from running a small model, and the way out."""
        reason: str | None = _engine(provider).why_not(_name(provider), trial, **options)
        return reason

    def unknown_options(self, provider: str, keys: Sequence[str]) -> list[str]:
        return list(_engine(provider).unknown_options(_name(provider), keys))

    def device(self, provider: str, settings: dict[str, str]) -> str:
        return str(_engine(provider).device(_name(provider), settings))

    def open(self, key: int, model: bytes | str, provider: str, **options: Any) -> float:
        """Loads a model or a file. Returns the seconds that it took."""
        session_class = _engine(provider).Session
        start = time.perf_counter()
        self._sessions[key] = session_class(model, _name(provider), **options)
        return time.perf_counter() - start

    def close(self, key: int) -> None:
        self._carriers.pop(key, None)
        if key in self._sessions:
            self._sessions.pop(key).close()

    def placement(self, key: int) -> tuple[list[str], ...]:
        """The ops that ran on the provider, on the CPU, and on a provider between the two."""
        return tuple(self._sessions[key].placement())

    def run(
        self,
        key: int,
        feeds: dict[str, Any],
        sampled: Sequence[str] = (),
        whole: Sequence[str] = (),
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """All outputs, less those only `sampled`; and for those, the shape and some elements."""
        outputs, samples = self._sessions[key].run(feeds), {}
        for name in sampled:
            array = outputs[name] if name in whole else outputs.pop(name)
            if isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.size:
                samples[name] = (array.shape, array.reshape(-1)[sampled_places(array.size)])
        return outputs, samples

    def carry(self, key: int, links: dict[str, str]) -> None:
        self._carriers[key] = Carrier(self._sessions[key].run, links)

    def step(self, key: int, feeds: dict[str, Any], lane: int) -> dict[str, Any]:
        return self._carriers[key].step(feeds, lane)

    def state(self, key: int) -> dict[str, Any]:
        return self._carriers[key].state()

    def run_once(
        self, model: bytes | str, samples: Sequence[dict[str, Any]], provider: str, **options: Any
    ) -> list[dict[str, Any]]:
        try:
            self.open(-1, model, provider, **options)
            return [self.run(-1, feeds)[0] for feeds in samples]
        finally:
            self.close(-1)

    def run_kept(
        self,
        model: bytes,
        weights: dict[str, Any],
        samples: Sequence[dict[str, Any]],
        provider: str,
        most_kept: int,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """`run_once` for a model without state, whose session is kept for the next such call."""
        kept = self._kept.setdefault(provider, {})
        session = kept.pop(model, None)
        if session is None:
            session = _engine(provider).Session(model, _name(provider), **options)
        results = [session.run({**weights, **feeds}) for feeds in samples]
        kept[model] = session
        if len(kept) > most_kept:
            kept.pop(next(iter(kept))).close()
        return results

    def time(
        self,
        keys: Sequence[int],
        batches: Sequence[Sequence[tuple[dict[str, Any], Sequence[str]]]],
        seconds: float,
    ) -> list[list[float]]:
        """Latencies of each session, from rounds that start with each in turn.

        The rounds go through the batches in order. A batch has the inputs of each session, with
        the names of those that are bfloat16 and come as uint16.
        """
        sessions = [self._sessions[key] for key in keys]
        runs = [[s.timed_call(*own) for s, own in zip(sessions, batch)] for batch in batches]
        for batch in [runs[0], *runs]:
            for run in batch:
                run()
        latencies: list[list[float]] = [[] for _ in keys]
        deadline, rounds = time.perf_counter() + seconds, 0
        while rounds < 4 or rounds % len(runs) or time.perf_counter() < deadline:
            for turn in range(len(keys)):
                index = (rounds + turn) % len(keys)
                start = time.perf_counter()
                runs[rounds % len(runs)][index]()
                latencies[index].append(time.perf_counter() - start)
            rounds += 1
        return latencies


def serve(first_provider: str = "") -> None:
    """The runtime of `first_provider` is imported at once, while the parent is busy."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides when this process ends.
    calls, replies = _taken(sys.stdin, "rb"), _taken(sys.stdout, "wb")
    replies.write(channel.GREETING)
    server = Server()
    channel.send(
        _answer(server, "version", [first_provider], {}) if first_provider else None, replies
    )
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[calls, requests], daemon=True).start()
    while True:
        channel.send(_answer(server, *requests.get()), replies)


def _taken(stream: IO[str], mode: str) -> IO[bytes]:
    """The pipe behind a standard stream, which then leads nowhere.

    Libraries print. And on Windows a DLL that loads looks at standard input, and so waits for as
    long as a thread is reading from it.
    """
    pipe = os.fdopen(os.dup(stream.fileno()), mode)
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, stream.fileno())
    os.close(nowhere)
    return pipe


def _listen(calls: IO[bytes], requests: queue.SimpleQueue[Any]) -> None:
    """The pipe closes however the parent dies, and that must end even an endless run."""
    try:
        while True:
            requests.put(channel.receive(calls))
    finally:
        os._exit(1)


def _answer(server: Server, method: str, arguments: Any, options: Any) -> tuple[bool, Any]:
    try:
        return True, getattr(server, method)(*arguments, **options)
    except Exception as error:  # The runtimes' exceptions share no narrower base class.
        return False, "MemoryError" if isinstance(error, MemoryError) else str(error) or repr(error)
