"""Start the worker, talk to it, and notice when it dies. Light enough to import first."""

import atexit
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from normfold import providers
from normfold.errors import Crash, InputError, Killed, OutOfMemory, RunError, TimedOut
from normfold.providers import HOME
from normfold.runners.child import channel

TIME_LIMIT = 600.0  # Seconds for one load or one run.
# Makes a package of the child's folder alone, so that another Python needs no normfold.
_START = """
import sys, types
sys.path[:] = filter(None, sys.path)
folder, first_provider, *search_path = sys.argv[1:]
sys.path[:] = search_path or sys.path
sys.modules["normfold_child"] = package = types.ModuleType("normfold_child")
package.__path__ = [folder]
from normfold_child.server import serve
serve(first_provider)
"""
_NO_MEMORY = "bad_alloc|bad allocation|Failed to allocate|Available memory of|MemoryError"
# A kernel went astray, and every later call to CUDA in that process would fail.
_SPOILS_CUDA = r"CUDA failure 7(00|1\d)\b|cudaError(IllegalAddress|MisalignedAddress|LaunchFailure)"


class Worker:
    """The parent's handle on the child process, which starts anew after a crash."""

    _spare: "Worker | None" = None

    def __init__(self, python: str | None = None, runtime: str = "onnxruntime") -> None:
        """Under another `python`, or else under this one. Messages name the `runtime`."""
        self._python, self.runtime = python, runtime
        self._process: subprocess.Popen[bytes] | None = None
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._has_greeted = False

    @classmethod
    def warm_up(cls) -> None:
        """Have a worker import onnxruntime while this process imports onnx."""
        cls._spare = cls()
        cls._spare._started()
        atexit.register(cls._spare.stop)

    @classmethod
    def take(cls) -> "Worker":
        worker, cls._spare = cls._spare or cls(), None
        return worker

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def call(self, method: str, *arguments: Any, patience: float = 0, **options: Any) -> Any:
        process = self._started()
        assert process.stdin is not None and process.stdout is not None
        deadline = time.monotonic() + TIME_LIMIT + patience
        try:
            if not self._has_greeted:
                self._await_greeting(process.stdout, deadline)
            channel.send((method, arguments, options), process.stdin)
            succeeded, reply = self._next_reply(deadline)
        except (EOFError, OSError, pickle.UnpicklingError):
            code = process.wait()
            self.stop()
            status = f"{code:#x}" if code > 255 else code  # As Windows' own codes are written.
            cause = signal.strsignal(-code) if code < 0 else f"exit status {status}"
            if not self._has_greeted:
                raise self._broken_install(f"Python ended with {cause}") from None
            if code == -9:
                raise Killed from None
            raise Crash(f"{self.runtime} crashed ({cause})") from None
        except BaseException:  # Given up: the next reply would belong to this request.
            self.stop()
            raise
        if succeeded:
            return reply
        if re.search(_NO_MEMORY, reply):
            raise OutOfMemory
        if re.search(_SPOILS_CUDA, reply):
            self.stop()
            raise Crash(f"{self.runtime} crashed ({tidied(reply).partition(' ; ')[0]})")
        raise RunError(f"{self.runtime} says: {tidied(reply)}")

    def _next_reply(self, deadline: float) -> Any:
        while time.monotonic() < deadline:
            with suppress(queue.Empty):  # On Windows, Ctrl-C acts only once a wait has ended.
                if isinstance(reply := self._replies.get(timeout=0.2), Exception):
                    raise reply
                return reply
        raise TimedOut(f"{self.runtime} gave no answer in {TIME_LIMIT:.0f} s")

    def _await_greeting(self, pipe: IO[bytes], deadline: float) -> None:
        self._replies = queue.SimpleQueue()
        threading.Thread(target=_listen, args=[pipe, self._replies], daemon=True).start()
        imported, problem = self._next_reply(deadline) or (True, "")
        if not imported:
            raise self._broken_install(tidied(problem))
        self._has_greeted = True

    def _broken_install(self, cause: str) -> InputError:
        if self._python is not None:
            return InputError(
                f"--python {self._python} cannot run models ({cause}); it must be Python 3.9 or "
                "later, with NumPy and onnxruntime or OpenVINO"
            )
        return InputError(
            f"onnxruntime cannot be imported ({cause}); run `pip uninstall -y onnxruntime "
            "onnxruntime-gpu`, and then `pip install` just one of them"
        )

    def _command(self) -> list[str]:
        folder = str(Path(channel.__file__).parent)
        if self._python is not None:
            return [self._python, "-c", _START, folder, ""]
        return [sys.executable, "-c", _START, folder, providers.of(HOME).address, *sys.path]

    def stop(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            process.kill()
            assert process.stdin is not None
            with suppress(OSError):  # If that was only a launcher, this ends the Python behind it.
                process.stdin.close()
            with suppress(OSError), process:
                pass

    def _started(self) -> "subprocess.Popen[bytes]":
        if self._process is None:
            self._process = subprocess.Popen(
                self._command(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={"ORT_DISABLE_TELEMETRY": "1", **os.environ},
            )
            self._has_greeted = False
        return self._process


def _listen(pipe: IO[bytes], replies: queue.SimpleQueue[Any]) -> None:
    """Passes on each reply, and at last the error that ends them."""
    try:
        if not any(line.endswith(channel.GREETING) for line in pipe):
            raise EOFError
        while True:
            replies.put(channel.receive(pipe))
    except Exception as error:
        replies.put(error)


def tidied(message: str) -> str:
    """Without the status code, and the C++ source lines and signatures."""
    message = re.sub(r"(Exception from|Check '.*' failed at) \S+:\d+:", "", message)
    message = re.sub(
        r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", "", message
    )
    message = re.sub(r"\S+\.(?:cc|h|cu):\d+ (?:[^(\n]*\([^\n]*?\)(?: const)? )?", "", message)
    return " ".join(message.split())[:400].rstrip(".")
