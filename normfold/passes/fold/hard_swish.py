"""A Clip takes in the scalar affines on both of its sides by becoming a HardSigmoid."""

import onnx_ir as ir

from normfold.analysis.affine import chains
from normfold.analysis.affine.chains import Chain, ChannelAffine
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Made, Operand, Patch, copy_of, make
from normfold.passes.fold import absorb


def as_hard_sigmoid(chain: Chain, facts: Facts, barriers: set[ir.Node]) -> Patch | None:
    """Clip(a·x + b, 0, h) == h · HardSigmoid(x, a/h, b/h), where the next affine takes the h.

    onnxruntime runs HardSigmoid in its blocked layout, and an Add of a constant outside it.
    """
    clip, affine = nodes.sole_reader(chain.output), chain.affine
    if clip is None or nodes.op(clip) != "Clip" or affine.axis is not None:
        return None
    low, high = facts.clip_bounds(clip)
    if (
        low != 0
        or high is None
        or not 0 < high < 1e3
        or facts.dtype(chain.input) != ir.DataType.FLOAT
    ):
        return None
    alpha, beta = (float(vector[0]) / high for vector in (affine.scale, affine.shift))
    sigmoid: Operand = make("HardSigmoid", chain.input, alpha=alpha, beta=beta)
    node = nodes.sole_reader(clip.outputs[0])
    if node is not None and nodes.op(node) == "Mul" and not chains.quiet_link(node, facts):
        if node.inputs[0] is node.inputs[1]:
            return None
        sigmoid = Made(copy_of(node, {node.inputs.index(clip.outputs[0]): sigmoid}))
        node = nodes.sole_reader(node.outputs[0])
    after = None if node in barriers else chains.quiet_link(node, facts)
    rest = ChannelAffine.of(high, 0.0, None).then(after.affine) if after else None
    if after is None or rest is None or not after.affine.scales:
        return None
    return Patch({after.node.outputs[0]: absorb.plain(sigmoid, rest, ir.DataType.FLOAT)})
