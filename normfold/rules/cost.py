"""A rough measure of work, in passes over an activation: enough to tell better from worse."""

from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts import Facts
from normfold.graph.patch import Made, Patch, Step

VIEW = 0.01
NOTICEABLE = VIEW / 2
_COSTS = {
    **dict.fromkeys(nodes.RESHAPES | {"Identity"}, VIEW),
    **dict.fromkeys(("Shape", "DequantizeLinear", "Gather", "Expand"), 0.0),
    "BatchNormalization": 1.5,
}


def of_node(node: ir.Node, facts: Facts) -> float:
    if not facts.is_activation(node.outputs[0]):
        return 0
    if node.op_type in nodes.CASTS and facts.dtype(node.outputs[0]) == facts.dtype(
        nodes.operand(node)
    ):
        return VIEW
    return _COSTS.get(node.op_type, 1)


def of_steps(steps: Iterable[Step], facts: Facts) -> float:
    return sum(
        of_node(step.twin, facts) if step.twin else _COSTS.get(step.op_type, 1)
        for step in steps
        if not _is_tiny(step)
    )


def _is_tiny(step: Step) -> bool:
    """Whether a new step computes a shape, or takes the first element of each set."""
    made = [item.step for item in step.inputs if isinstance(item, Made)]
    if step.op_type in ("Concat", "Gather", "Max", "Mul") and step.twin is None:
        return any(map(_is_tiny, made))
    return step.op_type == "Shape" or (step.op_type == "Slice" and step.twin is None)


def dying(replaced: Iterable[ir.Value], kept: Iterable[ir.Value], facts: Facts) -> list[ir.Node]:
    """The nodes on activations that nothing needs once some values are replaced."""
    needed = set(kept)
    found = dict.fromkeys(node for value in replaced if (node := value.producer()) is not None)
    lost: Counter[ir.Value] = Counter()
    pending = list(found)
    while pending:
        for value in set(nodes.data_operands(pending.pop())):
            source = value.producer()
            if source is None or source in found or not facts.is_activation(value):
                continue
            lost[value] += 1
            if all(
                item not in needed
                and not item.is_graph_output()
                and lost[item] == len(nodes.readers(item))
                for item in source.outputs
            ):
                found[source] = None
                pending.append(source)
    return list(found)


def saving(patch: Patch, facts: Facts) -> float:
    removed = dying(patch.results, patch.inputs(), facts)
    return sum(of_node(node, facts) for node in removed) - of_steps(patch.steps(), facts)
