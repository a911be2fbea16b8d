"""A Clip takes in the scalar affines on both of its sides, as a HardSwish or a HardSigmoid.

onnxruntime runs those in its blocked layout, and an Add of a constant outside it. A hard swish is
never written as HardSigmoid and Mul, which OpenVINO runs slowly.
"""

import math
from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from normfold.analysis.affine import chains
from normfold.analysis.affine.chains import ChannelAffine
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Made, Patch, copy_of, make
from normfold.passes.fold import absorb
from normfold.passes.fold.jobs import Folding
from normfold.passes.jobs import Context, Job, Proposal
from normfold.targets.costs import Pattern

HARD_SWISH_OPSET = 14  # The first that has the op.
_MAX_HEIGHT = 1e3  # A Clip that reaches further is a guard, and no activation.
_MAX_OFFSET = 16  # A larger one would cancel against a·x only after that is rounded.
_SPELLINGS = {"Clip": Pattern.CLIPPED_AFFINE, "HardSigmoid": Pattern.GATED_INPUT}


def fuse_hard_activations(context: Context) -> Iterator[Job]:
    barriers = context.shared(Folding).barriers
    for node in context.walk("Folding", partial(_is_wanted, context=context)):
        if (patch := _match(node, context.facts, barriers)) is None:
            continue
        if _written(patch) != "HardSwish" or context.facts.opset >= HARD_SWISH_OPSET:
            site = context.findings.site("Activation", node.outputs[0])
            yield Job(partial(Proposal, [patch], "fused", _written(patch)), [site])


def has_hard_swish(context: Context) -> bool:
    wanted = (node for node in context.nodes() if _is_wanted(node, context))
    matches = (_match(node, context.facts, set()) for node in wanted)
    is_on = "fold" not in context.recipe.skip
    return is_on and any(patch and _written(patch) == "HardSwish" for patch in matches)


def _written(patch: Patch) -> str:
    return patch.steps()[0].op_type


def _is_wanted(node: ir.Node, context: Context) -> bool:
    """Whether the spelling that it may be part of costs more than one op."""
    if (spelling := _SPELLINGS.get(nodes.op(node))) is None:
        return False
    x = nodes.operand(node)
    return context.costs.of(spelling, x) > context.costs.of("HardSwish", x)


def _match(node: ir.Node, facts: Facts, barriers: set[ir.Node]) -> Patch | None:
    return _of_clip(node, facts, barriers) if node.op_type == "Clip" else _of_gate(node, facts)


def _is_standard(alpha: float, beta: float) -> bool:
    return math.isclose(alpha, 1 / 6, rel_tol=1e-6) and math.isclose(beta, 0.5, rel_tol=1e-6)


def _of_gate(gate: ir.Node, facts: Facts) -> Patch | None:
    """x · HardSigmoid(x, 1/6, 1/2) == HardSwish(x), as torch exports it before opset 14."""
    x, product = nodes.operand(gate), nodes.sole_reader(gate.outputs[0])
    if product is None or nodes.op(product) != "Mul" or x not in product.inputs:
        return None
    is_swish = _is_standard(nodes.attribute(gate, "alpha", 0.2), nodes.attribute(gate, "beta", 0.5))
    if is_swish and facts.dtype(x) == ir.DataType.FLOAT:
        return Patch({product.outputs[0]: make("HardSwish", x)})
    return None


def _of_clip(clip: ir.Node, facts: Facts, barriers: set[ir.Node]) -> Patch | None:
    """Clip(a·x + b, 0, h) == h · HardSigmoid(x, a/h, b/h), where the next affine takes the h."""
    low, high = facts.clip_bounds(clip)
    if low != 0 or high is None or not 0 < high < _MAX_HEIGHT:
        return None
    chain = chains.chain_before(nodes.operand(clip), facts, barriers)
    # What runs along the channels is the fold's to take, into the layer before.
    before = chain.scalar_end(first=False) if chain else None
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
    may_gate = product is None and not rest.shifts and rest.axis is None
    if may_gate and last is not None and nodes.op(last) == "Mul" and x in last.inputs:
        product, end = last, last.outputs[0]
    if product is not None and product.inputs[0] is product.inputs[1]:
        return None
    is_swish = product is not None and x in product.inputs and _is_standard(alpha, beta)
    y = make("HardSwish", x) if is_swish else make("HardSigmoid", x, alpha=alpha, beta=beta)
    if product is not None and not is_swish:
        own = 0 if product.inputs[0] in (clip.outputs[0], after.node.outputs[0]) else 1
        y = Made(copy_of(product, {own: y}))
    return Patch({end: absorb.plain(y, rest, ir.DataType.FLOAT)})
