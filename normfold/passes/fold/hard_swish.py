"""A Clip takes in the scalar affines on both of its sides, as a HardSwish or a HardSigmoid.

onnxruntime runs those in its blocked layout, and an Add of a constant outside it. A hard swish is
never written as HardSigmoid and Mul, which OpenVINO runs slowly.
"""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from normfold.analysis.affine import chains
from normfold.analysis.affine.chains import ChannelAffine
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Made, Operand, Patch, copy_of, make
from normfold.passes.fold import absorb
from normfold.passes.fold.jobs import Folding
from normfold.passes.jobs import Context, Job, Proposal

HARD_SWISH_OPSET = 14  # The first that has the op.
_MAX_HEIGHT = 1e3  # A Clip that reaches further is a guard, and no activation.
_MAX_OFFSET = 16  # A larger one would cancel against a·x only after that is rounded.


class _Match(NamedTuple):
    """A patch, and the op that it writes."""

    patch: Patch
    op_type: str


def fuse_hard_activations(context: Context) -> Iterator[Job]:
    if not context.target.prefers_hard_activations:
        return
    barriers = context.shared(Folding).barriers
    for clip in context.walk("Folding", lambda node: nodes.op(node) == "Clip"):
        found = _match(clip, context.facts, barriers)
        if found and (found.op_type != "HardSwish" or context.facts.opset >= HARD_SWISH_OPSET):
            site = context.findings.site("Activation", clip.outputs[0])
            yield Job(partial(Proposal, [found.patch], "fused", found.op_type), [site])


def has_hard_swish(context: Context) -> bool:
    is_wanted = context.target.prefers_hard_activations and "fold" not in context.recipe.skip
    clips = (node for node in context.nodes() if is_wanted and nodes.op(node) == "Clip")
    matches = (_match(clip, context.facts, set()) for clip in clips)
    return any(found and found.op_type == "HardSwish" for found in matches)


def _match(clip: ir.Node, facts: Facts, barriers: set[ir.Node]) -> _Match | None:
    """Clip(a·x + b, 0, h) == h · HardSigmoid(x, a/h, b/h), where the next affine takes the h."""
    before, (low, high) = (
        chains.chain_before(nodes.operand(clip), facts, barriers),
        facts.clip_bounds(clip),
    )
    if before is None or low != 0 or high is None or not 0 < high < _MAX_HEIGHT:
        return None
    # What runs along the channels is the fold's to take, into the layer before.
    scalars = list(
        itertools.takewhile(lambda link: link.affine.axis is None, reversed(before.links))
    )
    before = chains.Chain.of(scalars[::-1]) if scalars else None
    if before is None or facts.dtype(before.input) != ir.DataType.FLOAT:
        return None
    x, node = before.input, nodes.sole_reader(clip.outputs[0])
    product = node if nodes.op(node) == "Mul" and not chains.quiet_link(node, facts) else None
    node = node if product is None else nodes.sole_reader(product.outputs[0])
    after = None if node in barriers else chains.quiet_link(node, facts)
    rest = ChannelAffine.of(high, 0.0, None).then(after.affine) if after else None
    if after is None or rest is None or not after.affine.scales:
        return None
    alpha, beta = (float(vector[0]) / high for vector in (before.affine.scale, before.affine.shift))
    if abs(beta) > _MAX_OFFSET:
        return None
    end, last = after.node.outputs[0], nodes.sole_reader(after.node.outputs[0])
    if (
        product is None
        and last is not None
        and nodes.op(last) == "Mul"
        and not rest.shifts
        and rest.axis is None
        and x in last.inputs
    ):
        product, end = last, last.outputs[0]
    if product is not None and product.inputs[0] is product.inputs[1]:
        return None
    is_standard = math.isclose(alpha, 1 / 6, rel_tol=1e-6) and math.isclose(beta, 0.5, rel_tol=1e-6)
    if product is not None and x in product.inputs and is_standard:
        return _Match(
            Patch({end: absorb.plain(make("HardSwish", x), rest, ir.DataType.FLOAT)}), "HardSwish"
        )
    y: Operand = make("HardSigmoid", x, alpha=alpha, beta=beta)
    if product is not None:
        own = 0 if product.inputs[0] in (clip.outputs[0], after.node.outputs[0]) else 1
        y = Made(copy_of(product, {own: y}))
    return _Match(Patch({end: absorb.plain(y, rest, ir.DataType.FLOAT)}), "HardSigmoid")
