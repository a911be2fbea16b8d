"""Find the norms whose mean dwarfs their deviation, by running the model.

Up to 1.26, onnxruntime's LayerNormalization takes the variance as E[x²] − E[x]².
"""

import math

import numpy as np

from normfold.analysis.norms.find import Norm
from normfold.errors import RunError
from normfold.graph.dataflow import Dataflow
from normfold.inputs.samples import gather
from normfold.inputs.sizes import Implied
from normfold.io.tensors import Array
from normfold.passes.jobs import Context
from normfold.remarks import Reason, Refusal
from normfold.runners import stepwise
from normfold.runners.model import ModelRunner
from normfold.runners.runtime import HOME

_MAX_RATIO = 10  # The kernel's error is 0.02 at 100 and goes with the square, so 2e-4 here.
_SAMPLES = 2  # The second made-up one has no padding.


def refusals(norms: list[Norm], context: Context) -> list[Refusal | None]:
    """For each norm, why it must not become a LayerNormalization, if anything speaks against it."""
    if not norms:
        return []
    lead = f"the LayerNormalization of {context.target.any_name} is inaccurate far from zero, and"
    try:
        ratios = _ratios(norms, context)
    except RunError as error:
        because = f"{lead} the model could not be run to rule that out: {error}"
        return [Refusal(Reason.UNSTABLE_KERNEL, because, "give --inputs")] * len(norms)
    found: list[Refusal | None] = []
    for ratio in ratios:
        seen = (
            "a tensor inside If, Loop or Scan cannot be measured"
            if ratio is None
            else f"its mean is up to {ratio:.0f} times its deviation"
        )
        is_safe = ratio is not None and ratio <= _MAX_RATIO
        remedy = "onnxruntime 1.27 mends that"
        found.append(None if is_safe else Refusal(Reason.UNSTABLE_KERNEL, f"{lead} {seen}", remedy))
    return found


def _ratios(norms: list[Norm], context: Context) -> list[float | None]:
    model, main = context.model.snapshot(as_declared=True), context.facts.model.graph
    readers: dict[str, list[int]] = {}
    for index, norm in enumerate(norms):
        if (value := context.facts.current(norm.views[-1].value)).graph is main:
            readers.setdefault(value.name or "", []).append(index)
    ratios: list[float | None] = [None] * len(norms)
    runner = ModelRunner(context.runtime, HOME, model)
    count = _SAMPLES if context.runtime.settings.inputs is None else None
    for feeds in gather(runner, Implied.of(context.facts), count).feeds:
        for found in stepwise.trace(context.runtime, HOME, Dataflow(model, feeds), feeds, readers):
            for name, array in found.items():
                for index in readers[name]:
                    ratios[index] = max(ratios[index] or 0, _ratio(array, norms[index]))
    return ratios


def _ratio(array: Array, norm: Norm) -> float:
    """The largest |mean| / √(variance + ε) among the sets."""
    layout = norm.views[-1].layout
    if not norm.rank_is_known:
        array, layout = array.reshape(-1, array.shape[-1]), ((), layout[-1])
    sizes, reduced = [], []
    for length, axis in zip(array.shape, layout):
        if not norm.is_mixed(axis):
            sizes.append(length)
            reduced.append(norm.is_reduced(axis))
            continue
        known = math.prod(f.size for f in axis if isinstance(f.size, int))
        unknown = iter([length // known])  # Any further unknown factor is merged into the first.
        sizes += [f.size if isinstance(f.size, int) else next(unknown, 1) for f in axis]
        reduced += [factor in norm.reduced for factor in axis]
    sets, axes = array.astype(np.float64).reshape(sizes), tuple(np.flatnonzero(reduced))
    with np.errstate(all="ignore"):
        ratios = np.abs(sets.mean(axes)) / np.sqrt(sets.var(axes) + norm.epsilon)
    return float(np.nan_to_num(ratios, posinf=1e9).max(initial=0))
