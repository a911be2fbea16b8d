"""A wrong ε shows only on faint activations, which no real input need have."""

import math
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from normfold.errors import RunError
from normfold.graph.dataflow import Dataflow
from normfold.io import tensors
from normfold.options import Feeds
from normfold.providers import HOME
from normfold.runners import half
from normfold.runners.model import ModelRunner
from normfold.verify.inputs.thresholds import numbers
from normfold.verify.measure.losses import Span
from normfold.verify.measure.noise import Noise

WRONG_EPSILON = "wrong ε"
LEAST_SNR = 20  # dB. An ε that is twice as large leaves 15.
_RAISED_TO = 1e-6  # Converters raise a smaller ε, which float16 would lose, at most to this.
_LARGEST = 1e-2  # A larger constant is no ε.


def larger_if_other(flows: tuple[Dataflow, Dataflow], span: Span) -> float | None:
    """The larger of the two ε of a layer, if they differ by more than a conversion explains."""
    old, new = (_largest(*side) for side in zip(flows, (span.old_nodes, span.nodes)))
    low, high = sorted((old, new))
    # Where one side has none, its Add may just lie in the next layer.
    return high if low and high > max(_RAISED_TO, 1.5 * low) else None


def _largest(flow: Dataflow, indices: Iterable[int]) -> float:
    found = [0.0]
    for node in (flow.nodes[index] for index in indices):
        found += (a.f for a in node.attribute if a.name == "epsilon")
        if node.op_type == "Add":
            found += (own[0] for name in node.input if len(own := numbers(name, flow)) == 1)
    return max(number for number in found if number <= _LARGEST)


def snr_when_faint(
    runner: ModelRunner,
    flows: tuple[Dataflow, Dataflow],
    span: Span,
    like: tuple[Feeds, Feeds],
    epsilon: float,
) -> float:
    """For a layer with one input, on noise as large as the ε and as its root, in float32."""
    results = []
    ends = (span.old_nodes, span.old_end), (span.nodes, span.end)
    with suppress(RunError):
        for flow, feeds, (indices, end) in zip(flows, like, ends):
            ((name, real),) = feeds.items()
            noise = np.random.default_rng(0).standard_normal(real.shape)
            noise = noise if real.min() < 0 else np.abs(noise)
            probes = [{name: np.asarray(noise * k, real.dtype)} for k in (epsilon**0.5, epsilon)]
            piece = half.in_float32(flow.piece(indices, feeds, [end]))
            results.append([run[end] for run in runner.runtime.run(piece, HOME, probes)])
        ratios = (Noise(a, b).snr for a, b in zip(*results) if not tensors.has_nan(a))
        return min(ratios, default=math.inf)
    return math.inf
