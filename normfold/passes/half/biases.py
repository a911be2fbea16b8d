"""Round a large bias without shifting its channel.

A folded bias carries its BatchNorm's mean, so it is often larger than what is left of the sum.
Its rounding error is then large too, and the same at every position. Scaling the channel's weights
by the same ratio turns it into a gain error, which is only as large as the sum.
"""

import numpy as np

from normfold.graph import nodes
from normfold.graph.recoding import Recoding
from normfold.io import tensors
from normfold.io.tensors import SMALLEST_HALF
from normfold.passes.half import constants
from normfold.passes.half.flow import Flow
from normfold.passes.half.ranges import Ranges


def round_with_weights(plan: Recoding, flow: Flow, ranges: Ranges) -> None:
    """For a plan whose constants are settled."""
    for layer in flow.active:
        own = [v for v in nodes.operands(layer)[1:] if nodes.sole_reader(v) is layer]
        if nodes.op(layer) not in ("Conv", "Gemm") or sum(v in plan.tensors for v in own) != 2:
            continue
        weight, bias = map(constants.held_by, own)
        assert weight is not None and bias is not None
        axis = 0 if layer.op_type == "Conv" or nodes.attribute(layer, "transB") else 1
        exact = tensors.read(bias).astype(np.float64)
        is_large = np.abs(exact) > max(ranges[layer.outputs[0]].rms, SMALLEST_HALF)
        if exact.shape == (weight.shape[axis],) and is_large.any():
            rounded = plan.tensors[own[1]]
            ratio = np.divide(tensors.read(rounded), exact, np.ones_like(exact), where=is_large)
            shape = [-1 if at == axis else 1 for at in range(len(weight.shape))]
            plan.tensors[own[0]] = tensors.ScaledTensor(
                weight, [ratio.reshape(shape)], rounded.dtype
            )
