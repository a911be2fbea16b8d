"""Messages between two processes that may have different Pythons and NumPys."""

from __future__ import annotations

import pickle
from typing import IO, Any

GREETING = b"normfold worker\n"  # What comes before it is Python's own output at start-up.


class _Writer(pickle.Pickler):
    """NumPy 1 cannot unpickle the arrays of NumPy 2, so they travel as type, shape and bytes."""

    def persistent_id(self, value: Any) -> Any:
        if type(value).__module__ != "numpy":
            return None
        if value.dtype.kind in "OU":
            return "O", value.shape, value.reshape(-1).tolist()
        flat = value.reshape(-1).copy() if value.size < 2 else value.ravel()
        return value.dtype.str, value.shape, pickle.PickleBuffer(flat.view("u1"))


class _Reader(pickle.Unpickler):
    """Puts those arrays together again."""

    def persistent_load(self, parts: Any) -> Any:
        import numpy as np

        kind, shape, content = parts
        flat = np.array(content, object) if kind == "O" else np.frombuffer(content, kind)
        return (flat if flat.flags.writeable else flat.copy()).reshape(shape)


def send(message: object, pipe: IO[bytes]) -> None:
    _Writer(pipe, 5).dump(message)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    return _Reader(pipe).load()
