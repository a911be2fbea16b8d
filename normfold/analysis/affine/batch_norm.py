"""What a BatchNormalization node is used for, which is not always what its name says."""

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.remarks import Reason, Refusal

_REACH = 6  # Ops between a tensor and a mean of it, in the spellings that exporters use.


def is_batch_norm(node: ir.Node, facts: Facts) -> bool:
    """False for one that standardizes a weight."""
    return nodes.op(node) == "BatchNormalization" and facts.is_activation(node.outputs[0])


def is_instance_norm(batch_norm: ir.Node, facts: Facts) -> bool:
    """Whether it works on a view [1, N·C, …], in which each channel is one instance's."""
    x, reader = nodes.operand(batch_norm), nodes.sole_reader(batch_norm.outputs[0])
    shape = facts.shape(x) or ()
    viewed = nodes.op(x.producer()) == "Reshape" and nodes.op(reader) == "Reshape"
    return viewed and len(shape) > 2 and shape[0] == 1


def is_fed_its_own_statistics(batch_norm: ir.Node) -> bool:
    """Whether its mean is computed from its own input."""
    layer = {nodes.operand(batch_norm, 3)}
    for _ in range(_REACH):
        layer = {v for item in layer if (source := item.producer()) for v in nodes.operands(source)}
        if batch_norm.inputs[0] in layer:
            return True
    return False


def untracked(batch_norm: ir.Node, facts: Facts) -> Refusal:
    remedy = "to freeze it, measure statistics with --calibrate DATA"
    return Refusal(
        Reason.BATCH_STATISTICS,
        "it has no running statistics, so it uses those of its input in eval mode too",
        "" if is_instance_norm(batch_norm, facts) else remedy,
    )
