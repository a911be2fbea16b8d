"""Find the norms whose mean stays near zero, whatever the units of the model's inputs.

Some of onnxruntime's kernels take the variance as E[x²] − E[x]², which holds only for those: its
GroupNorm and SkipLayerNormalization, and up to 1.26 its LayerNormalization.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from normfold.analysis.norms.find import Norm
from normfold.errors import RunError
from normfold.graph import nodes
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


class Sets(NamedTuple):
    """A norm's input, and what gives the largest |mean| / √(variance + ε) among its sets."""

    value: ir.Value
    ratio: Callable[[Array], float]


def of_norm(norm: Norm) -> Sets:
    return Sets(norm.views[-1].value, partial(_ratio, norm=norm))


def of_rows(norm: ir.Node) -> Sets:
    """Of a node that normalizes the last axis."""
    return Sets(
        nodes.operand(norm), partial(_largest_ratio, axes=(-1,), epsilon=nodes.epsilon(norm))
    )


def of_instances(norm: ir.Node) -> Sets:
    def ratio(array: Array) -> float:
        return _largest_ratio(array, tuple(range(2, array.ndim)), nodes.epsilon(norm))

    return Sets(nodes.operand(norm), ratio)


def are_bounded(inputs: list[Sets], context: Context) -> list[bool]:
    """For each norm, whether its mean is shown to stay within a few deviations of zero.

    Trained weights must lie between it and the inputs, and a run must show that they turn the
    inputs' offsets into differences between its elements.
    """
    facts, readers = context.facts, dict[str, list[int]]()
    for index, sets in enumerate(inputs):
        value = facts.current(sets.value)
        if value.graph is facts.model.graph and not context.exactness.may_be_exact(value):
            readers.setdefault(value.name or "", []).append(index)
    ratios: dict[int, float] = {}
    try:
        for name, array in _activations(list(readers), context) if readers else ():
            for index in readers[name]:
                ratios[index] = max(ratios.get(index, 0), inputs[index].ratio(array))
    except RunError:
        ratios.clear()
    return [ratios.get(index, math.inf) <= _MAX_RATIO for index in range(len(inputs))]


def suit_float32_sums(inputs: list[Sets], context: Context) -> list[bool]:
    """Likewise. Unless it is flat, a float16 input loses more to an offset than such a kernel."""
    values = [context.facts.current(sets.value) for sets in inputs]
    are_half = [context.facts.dtype(value) == ir.DataType.FLOAT16 for value in values]
    bounded = iter(are_bounded([s for s, is_half in zip(inputs, are_half) if not is_half], context))
    return [
        not context.exactness.may_be_exact(value) if is_half else next(bounded)
        for value, is_half in zip(values, are_half)
    ]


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
    return _largest_ratio(array.reshape(sizes), tuple(np.flatnonzero(reduced)), norm.epsilon)


def _largest_ratio(array: Array, axes: tuple[int, ...], epsilon: float) -> float:
    sets = array.astype(np.float64)
    with np.errstate(all="ignore"):
        ratios = np.abs(sets.mean(axes)) / np.sqrt(sets.var(axes) + epsilon)
    return float(np.nan_to_num(ratios, posinf=1e9).max(initial=0))
