"""Time a command and watch its memory."""

import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

_TIME_LIMIT = 600


@dataclass
class Usage:
    status: int
    seconds: float
    megabytes: float  # Peak resident memory of the process and its children together.


def measure(command: Sequence[str]) -> Usage:
    start, peak, ended = time.perf_counter(), 0, threading.Event()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    process = psutil.Process(child.pid)

    def watch() -> None:
        nonlocal peak
        while not ended.wait(0.03):
            with suppress(psutil.Error):
                family = (process, *process.children())
                peak = max(peak, sum(member.memory_info().rss for member in family))
                if time.perf_counter() - start > _TIME_LIMIT:
                    process.kill()

    threading.Thread(target=watch, daemon=True).start()
    status = child.wait()
    ended.set()
    return Usage(status, time.perf_counter() - start, peak / 1e6)
