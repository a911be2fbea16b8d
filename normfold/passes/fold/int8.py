"""What a fold would cost a model that is quantized afterwards, with one step for each weight.

The step follows the weight's largest entry. A scale that differs widely between channels leaves
the small ones few levels.
"""

import math

import numpy as np

from normfold.analysis.affine.chains import Chain
from normfold.graph import nodes
from normfold.graph.patch import Constant, Patch
from normfold.io import tensors
from normfold.io.tensors import ScaledTensor
from normfold.remarks import Reason, Refusal

_MAX_LOSS_DB = 1.0  # In one layer; a model then loses no more than that as a whole.


def is_plain_scale(chain: Chain) -> bool:
    """A factor for each channel, at most behind a MatMul's bias: no BatchNorm in any spelling."""
    links, source = chain.links, nodes.op(chain.input.producer())
    if source == "MatMul" and links[0].node.op_type == "Add":
        links = links[1:]
    is_per_channel = any(link.affine.axis is not None for link in links)
    # onnxruntime folds a Mul into the Conv before it anyway, as it loads a model.
    is_folded_at_load = source == "Conv" and chain.links[0].node.op_type == "Mul"
    shifts = any(link.affine.axis is not None and link.affine.shifts for link in links)
    return is_per_channel and not (shifts or chain.batch_norms or is_folded_at_load)


def require_no_loss(patch: Patch) -> None:
    made = (item for step in patch.steps() for item in step.inputs if isinstance(item, Constant))
    weights = (item.tensor for item in made if isinstance(item.tensor, ScaledTensor))
    if (loss := max(map(_loss_db, weights), default=0)) > _MAX_LOSS_DB:
        raise Refusal(
            Reason.INT8_ACCURACY,
            f"folding it would cost its layer {loss:.1f} dB if that is quantized per tensor",
            "--fold-scales folds it anyway",
        )


def _loss_db(weight: ScaledTensor) -> float:
    """By how much the quantization noise would grow, after the factor is applied either way."""
    *earlier, factor = weight.factors
    before = after = 0.0
    for span, piece in ScaledTensor(weight.base, earlier).exact_pieces():
        before = max(before, float(np.abs(piece).max()))
        after = max(after, float(np.abs(piece * tensors.rows_of(factor, span)).max()))
    return 10 * math.log10(after**2 / (before**2 * float(np.mean(factor**2)))) if after else 0
