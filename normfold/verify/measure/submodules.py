"""Name the first submodule of a torch module whose result its export does not have."""

import math
from collections import defaultdict
from contextlib import suppress

import numpy as np

from normfold.errors import RunError
from normfold.graph.dataflow import Dataflow
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import Array
from normfold.options import Feeds
from normfold.providers import HOME
from normfold.runners import stepwise
from normfold.runners.model import ModelRunner
from normfold.runners.runner import Call, Runner
from normfold.runners.runtime import Runtime
from normfold.verify import limits
from normfold.verify.measure import formats, metrics
from normfold.verify.pair import branches
from normfold.verify.pair.side import Side


def first_differing(
    module: Runner, runtime: Runtime, model: StoredModel, feeds: Feeds
) -> tuple[str, str] | None:
    """Its name and class. A result that the export folded away is missed by no one after it."""
    with suppress(RunError):
        if not (calls := module.calls(feeds)):
            return None
        side = Side(ModelRunner(runtime, HOME, model), feeds)
        model = branches.inlined(model, branches.taken(side, feeds))
        by_size: dict[int, list[Array]] = defaultdict(list)
        for found in stepwise.trace(runtime, HOME, Dataflow(model, feeds), feeds, None):
            for shape, values in found.values():
                by_size[math.prod(shape)].append(values.astype(np.float32))
        # The rounding of all earlier layers is in each tensor.
        limit = limits.JITTER_FACTOR * formats.limit(model)
        sound, first = list[Call](), None
        for call in reversed(calls):
            errors = (metrics.gap(call.sample, other).error for other in by_size[call.size])
            is_healed = any(call.result in later.arguments or later.holds(call) for later in sound)
            if is_healed or min(errors, default=np.inf) <= limit:
                sound.append(call)
            else:
                first = call
        if first is not None:
            return first.name, first.kind
    return None
