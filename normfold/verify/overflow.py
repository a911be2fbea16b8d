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
    """A clause that names it. Minus infinity alone is no overflow, as masks are filled with it."""
    flow = Dataflow(runner.model, feeds)
    watched = {
        n for n in flow.varying - flow.inputs if flow.halves.get(n) == onnx.TensorProto.FLOAT16
    }
    with suppress(RunError):  # This only adds to a message.
        for found in stepwise.trace(runner.runtime, runner.provider, flow, feeds, watched):
            for name, array in found.items():
                if isinstance(array, np.ndarray) and np.isposinf(array).any():
                    op_type = flow.nodes[flow.position[name]].op_type
                    return f"overflows float16 at {op_type} '{name}'"
    return None
