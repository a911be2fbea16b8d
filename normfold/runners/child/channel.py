"""Messages between two processes that may have different Pythons and NumPys."""

from __future__ import annotations

import pickle
from typing import IO, Any

GREETING = b"normfold worker\n"  # What comes before it is Python's own output at start-up.


class _Writer(pickle.Pickler):
    """NumPy 1 cannot unpickle the arrays of NumPy 2, so they travel as calls of `numpy.ndarray`."""

    def reducer_override(self, value: Any) -> Any:
        if type(value).__module__ != "numpy":
            return NotImplemented
        import numpy as np

        if value.dtype.kind in "OU":
            items = zip(np.ndindex(value.shape), value.reshape(-1).tolist())
            return np.ndarray, (value.shape, "O"), None, None, items
        flat = value.ravel()
        if flat.size < 2 or not flat.flags.writeable:  # Or it would arrive read-only.
            flat = flat.copy()
        return np.ndarray, (value.shape, value.dtype.str, pickle.PickleBuffer(flat.view("u1")))


def send(message: object, pipe: IO[bytes]) -> None:
    writer = _Writer(pipe, 5)
    # An array sent twice must arrive as two: a BatchNorm in training writes into its inputs.
    writer.fast = True
    writer.dump(message)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    return pickle.load(pipe)
