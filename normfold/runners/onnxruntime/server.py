"""The child process's end of the pipes: pickled requests come in, and replies go out."""

import os
import pickle
import queue
import signal
import sys
import threading
from typing import IO, Any

from normfold.runners.onnxruntime.process import GREETING


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides when this process ends.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Libraries print; the pipe is ours alone.
    replies.write(GREETING)
    try:
        from normfold.runners.onnxruntime.worker import Server

        server = Server()
        server.version()
    except Exception as error:  # A damaged install fails in many ways.
        _send(f"{type(error).__name__}: {error}", replies)
        return
    _send(None, replies)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[requests], daemon=True).start()
    while True:
        _send(_answer(server, *requests.get()), replies)


def _listen(requests: "queue.SimpleQueue[Any]") -> None:
    """The pipe closes however the parent dies, and that must end even an endless run."""
    try:
        with os.fdopen(sys.stdin.fileno(), "rb") as pipe:
            while True:
                requests.put(pickle.load(pipe))
    finally:
        os._exit(1)


def _answer(server: object, method: str, arguments: Any, options: Any) -> tuple[bool, Any]:
    try:
        return True, getattr(server, method)(*arguments, **options)
    except Exception as error:  # onnxruntime's exceptions share no narrower base class.
        return False, "MemoryError" if isinstance(error, MemoryError) else str(error) or repr(error)


def _send(reply: object, pipe: IO[bytes]) -> None:
    pickle.dump(reply, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()
