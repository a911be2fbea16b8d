"""Find the norms whose mean stays near zero, whatever the units of the model's inputs.

Up to 1.26, onnxruntime's LayerNormalization takes the variance as E[x²] − E[x]², which holds only
for those.
"""

import math
from collections.abc import Iterator

import numpy as np

from normfold.analysis.norms.find import Norm
from normfold.errors import RunError
from normfold.graph.dataflow import Dataflow
from normfold.inputs.samples import gather
from normfold.inputs.sizes import Implied
from normfold.io import tensors
from normfold.io.tensors import Array
from normfold.options import Feeds
from normfold.passes.jobs import Context
from normfold.providers import HOME
from normfold.runners import stepwise
from normfold.runners.model import ModelRunner

_MAX_RATIO = 10  # The kernel's error is 0.02 at 100 and goes with the square, so 2e-4 here.
_SAMPLES = 2  # The second made-up one has no padding.
_FAR = 1000  # In deviations. A norm that this offset does not reach, no larger one does.
_MAX_SETTINGS = 4  # An input with so few elements holds settings, such as a speed, and no data.
_BUDGET = 2 << 30  # Bytes for a few layers, as an offset may reach the sizes of tensors.


def are_bounded(norms: list[Norm], context: Context) -> list[bool]:
    """For each norm, whether its mean is shown to stay within a few deviations of zero.

    Trained weights must lie between it and the inputs, and a run must show that they turn the
    inputs' offsets into differences between its elements.
    """
    facts, readers = context.facts, dict[str, list[int]]()
    for index, norm in enumerate(norms):
        value = facts.current(norm.views[-1].value)
        if value.graph is facts.model.graph and not context.exactness.may_be_exact(value):
            readers.setdefault(value.name or "", []).append(index)
    if not readers:
        return [False] * len(norms)
    ratios: dict[int, float] = {}
    try:
        for name, array in _activations(list(readers), context):
            for index in readers[name]:
                ratios[index] = max(ratios.get(index, 0), _ratio(array, norms[index]))
    except RunError:
        ratios.clear()
    return [ratios.get(index, math.inf) <= _MAX_RATIO for index in range(len(norms))]


def _activations(names: list[str], context: Context) -> Iterator[tuple[str, Array]]:
    model, runtime = context.model.snapshot(as_declared=True), context.runtime
    count = _SAMPLES if runtime.settings.inputs is None else None
    usual = gather(ModelRunner(runtime, HOME, model), Implied.of(context.facts), count).feeds
    trials = [*((feeds, 0) for feeds in usual), *((far, _BUDGET) for far in _moved(usual[-1]))]
    for feeds, budget in trials:
        flow = Dataflow(model, feeds)
        for found in stepwise.trace(runtime, HOME, flow, feeds, set(names), budget=budget):
            yield from found.items()


def _moved(feeds: Feeds) -> Iterator[Feeds]:
    """The inputs far above and far below zero, each by another amount so that none cancels."""
    data = {name: value for name, value in feeds.items() if _holds_data(value)}
    if not data:
        return
    for sign in (1, -1):
        offsets = sign * _FAR * np.linspace(1, 2, len(data))
        yield feeds | {name: _plus(data[name], far) for name, far in zip(data, offsets)}


def _holds_data(value: object) -> bool:
    """Floats, pixels or samples of sound; wider integers are ids and sizes."""
    if not isinstance(value, np.ndarray) or value.size <= _MAX_SETTINGS:
        return False
    return tensors.is_float(value) or (value.dtype.kind in "iu" and value.itemsize <= 2)


def _plus(array: Array, deviations: float) -> Array:
    if array.dtype.kind in "iu":  # Two neighbouring numbers at one end of the type.
        ends = np.iinfo(array.dtype)
        return np.asarray((ends.max - 1 if deviations > 0 else ends.min) + array % 2, array.dtype)
    wide = array.astype(np.float64)
    with np.errstate(over="ignore"):
        return np.asarray(wide + deviations * (wide.std() or 1), array.dtype)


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
