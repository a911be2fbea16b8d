"""Find the op at which a float16 model first passes 65504."""

from contextlib import suppress

import numpy as np
import onnx

from normfold.errors import RunError
from normfold.options import Feeds
from normfold.runners.model import ModelRunner
from normfold.verify.pair.side import Side


def first(runner: ModelRunner, feeds: Feeds) -> str | None:
    """A clause that names it. Minus infinity counts only if NaN follows, as masks hold it too."""
    side, below = Side(runner, feeds), None
    halves = {name for name, dtype in side.halves.items() if dtype == onnx.TensorProto.FLOAT16}
    with suppress(RunError):  # This only adds to a message.
        for name, array in side.traced(halves & side.varying - side.inputs, feeds):
            if not isinstance(array, np.ndarray):
                continue
            clause = f"overflows float16 at {side.maker(name).op_type} '{name}'"
            if np.isposinf(array).any():
                return clause
            if np.isneginf(array).any():
                below = clause
            elif np.isnan(array).any():
                return None if side.maker(name).op_type == "Softmax" else below
    return None
