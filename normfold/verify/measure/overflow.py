"""Find the op at which a float16 model first passes 65504."""

from contextlib import suppress

import numpy as np
import onnx

from normfold.errors import RunError
from normfold.graph.dataflow import Dataflow
from normfold.options import Feeds
from normfold.runners import stepwise
from normfold.runners.model import ModelRunner


def first(runner: ModelRunner, feeds: Feeds) -> str | None:
    """A clause that names it. Minus infinity counts only if NaN follows, as masks hold it too."""
    flow = Dataflow(runner.model, feeds)
    watched = {
        n for n in flow.varying - flow.inputs if flow.halves.get(n) == onnx.TensorProto.FLOAT16
    }
    below = None
    with suppress(RunError):  # This only adds to a message.
        for found in stepwise.trace(runner.runtime, runner.provider, flow, feeds, watched):
            for name, array in found.items():
                if not isinstance(array, np.ndarray):
                    continue
                op_type = flow.maker(name).op_type
                clause = f"overflows float16 at {op_type} '{name}'"
                if np.isposinf(array).any():
                    return clause
                if np.isneginf(array).any():
                    below = clause
                elif np.isnan(array).any():
                    return None if op_type == "Softmax" else below
    return None
