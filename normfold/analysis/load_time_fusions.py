"""Constant factors that belong to a pattern which runtimes fuse, and so must stay put."""

from itertools import islice

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.facts.facts import Facts

_REACH = 4  # Layout ops between an attention scale and its MatMul.


def protected_nodes(facts: Facts) -> set[ir.Node]:
    protected: set[ir.Node] = set()
    for node in nodes.walk(facts.model.graph):
        kind = nodes.op(node)
        if kind in ("Erf", "Tanh"):
            protected.update(_gelu(node, facts))
        elif kind == "Div" and _is_deviation(nodes.operand(node, 1), facts):
            # The scale and shift of a norm that is left for the runtime to fuse.
            protected.update(_following(node, "Cast", "Mul", "Add"))
        elif kind == "MatMul" and all(map(facts.is_activation, nodes.operands(node))):
            protected.update(_attention_scales(node, facts))
    return protected


def torch_group_norm(instance_norm: ir.Node, facts: Facts) -> list[ir.Node]:
    """The Mul and the Add of Reshape, InstanceNormalization, Reshape, Mul, Add on an image."""
    if nodes.op(instance_norm) != "InstanceNormalization":
        return []
    scale, bias = map(facts.small, instance_norm.inputs[1:])
    if scale is None or bias is None or (scale != 1).any() or bias.any():
        return []
    found = _following(instance_norm, "Reshape", "Mul", "Add")
    is_viewed = nodes.op(nodes.operand(instance_norm).producer()) == "Reshape"
    is_whole = is_viewed and len(found) == 3 and facts.rank(found[-1].outputs[0]) == 4
    return found[1:] if is_whole else []


def _is_scalar_op(node: ir.Node | None, facts: Facts, *kinds: str, only: float = 0) -> bool:
    if node is None or nodes.op(node) not in kinds:
        return False
    numbers = [number for number in map(facts.scalar, node.inputs) if number is not None]
    return bool(numbers) and only in (0, numbers[0])


def _is_deviation(value: ir.Value, facts: Facts) -> bool:
    return nodes.op(value.producer()) == "Sqrt" and facts.is_activation(value)


def _following(node: ir.Node, *kinds: str) -> list[ir.Node]:
    """The nodes in a row behind this one that are of these kinds, any of which may be missing."""
    found = []
    for kind in kinds:
        reader = nodes.sole_reader(node.outputs[0])
        if reader is not None and nodes.op(reader) == kind:
            found.append(node := reader)
    return found


def _gelu(curve: ir.Node, facts: Facts) -> list[ir.Node]:
    """The + 1 and the halving in x · ½ · (1 + erf(…)), in whichever order they come."""
    node = nodes.sole_reader(curve.outputs[0])
    if node is None or not _is_scalar_op(node, facts, "Add", only=1):
        return []
    found = [node]
    for _ in range(2):
        node = nodes.sole_reader(node.outputs[0])
        if node is None or nodes.op(node) not in ("Mul", "Div"):
            break
        for item in (node, *node.predecessors()):
            halves = _is_scalar_op(item, facts, "Mul", only=0.5)
            found += [item] if halves or _is_scalar_op(item, facts, "Div", only=2) else []
    return found


def _attention_scales(scores: ir.Node, facts: Facts) -> list[ir.Node]:
    """The 1/√d on queries or keys, which a runtime takes into the MatMul for free."""
    through = nodes.LAYOUT_OPS | nodes.CASTS
    views = (islice(nodes.upstream(value, through), _REACH) for value in nodes.operands(scores))
    sources = (value.producer() for view in views for value in view)
    return [node for node in sources if node and _is_scalar_op(node, facts, "Mul", "Div")]
