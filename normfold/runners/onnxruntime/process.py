"""Start the worker, talk to it, and notice when it dies. Light enough to import first."""

import atexit
import math
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import IO, Any

from normfold.errors import Crash, InputError, Killed, OutOfMemory, RunError, TimedOut

TIME_LIMIT = 600.0  # Seconds for one load or one run.
GREETING = b"normfold worker\n"  # What comes before it is Python's own output at start-up.
_START = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from normfold.runners.onnxruntime.server import serve; serve()"
)
_NO_MEMORY = "bad_alloc|bad allocation|Failed to allocate|Available memory of|MemoryError"


class Worker:
    """The parent's handle on the child process, which starts anew after a crash."""

    _spare: "Worker | None" = None

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._deadline = math.inf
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
        self._deadline = time.monotonic() + TIME_LIMIT + patience
        try:
            if not self._has_greeted:
                self._await_greeting(process.stdout)
            pickle.dump((method, arguments, options), process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            succeeded, reply = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            code = process.wait()
            self.stop()
            if time.monotonic() > self._deadline:
                raise TimedOut(f"onnxruntime gave no answer in {TIME_LIMIT:.0f} s") from None
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            if not self._has_greeted:
                raise _broken_install(f"Python ended with {cause}") from None
            if code == -9:
                raise Killed from None
            raise Crash(f"onnxruntime crashed ({cause})") from None
        except BaseException:  # Interrupted: the next reply would belong to this request.
            self.stop()
            raise
        finally:
            self._deadline = math.inf
        if succeeded:
            return reply
        if re.search(_NO_MEMORY, reply):
            raise OutOfMemory
        raise RunError(f"onnxruntime says: {_tidied(reply)}")

    def _await_greeting(self, replies: IO[bytes]) -> None:
        if not any(line.endswith(GREETING) for line in replies):
            raise EOFError
        if problem := pickle.load(replies):
            raise _broken_install(_tidied(problem))
        self._has_greeted = True

    def stop(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            process.kill()
            with suppress(OSError), process:
                pass

    def _started(self) -> "subprocess.Popen[bytes]":
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={"ORT_DISABLE_TELEMETRY": "1", **os.environ},
            )
            self._has_greeted = False
            threading.Thread(target=self._watch, args=[self._process], daemon=True).start()
        return self._process

    def _watch(self, process: "subprocess.Popen[bytes]") -> None:
        while self._process is process:
            time.sleep(1)
            if time.monotonic() > self._deadline:
                process.kill()


def _broken_install(cause: str) -> InputError:
    return InputError(
        f"onnxruntime cannot be imported ({cause}); run `pip uninstall -y onnxruntime "
        "onnxruntime-gpu`, and then `pip install` just one of them"
    )


def _tidied(message: str) -> str:
    """Without the status code, and the C++ source lines and signatures."""
    message = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", message)
    message = re.sub(r"\S+\.(?:cc|h|cu):\d+ (?:[^(\n]*\([^\n]*?\)(?: const)? )?", "", message)
    return " ".join(message.split())[:400].rstrip(".")
