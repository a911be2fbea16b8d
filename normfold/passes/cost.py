"""What a patch saves, by the costs of the target."""

from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir

from normfold.analysis import calls
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Made, Patch, Step
from normfold.targets.costs import VIEW
from normfold.targets.rules import UNKNOWN, TensorType
from normfold.targets.target import Target

NOTICEABLE = VIEW / 2  # A saving must be at least one view.


class Costs:
    """What the nodes of one model cost on one target."""

    def __init__(self, facts: Facts, target: Target) -> None:
        self._facts, self._target = facts, target

    def of(self, op: str, x: ir.Value) -> float:
        """Of an op type or a pattern that reads this value."""
        dtype, shape, _ = calls.type_of(x, self._facts)
        return self._target.cost(op, dtype, shape)

    def of_node(self, node: ir.Node) -> float:
        facts, output = self._facts, node.outputs[0]
        if not facts.is_activation(output):
            return 0
        if node.op_type in nodes.CASTS and facts.dtype(output) == facts.dtype(nodes.operand(node)):
            return VIEW
        return self.of(node.op_type, next(iter(nodes.operands(node)), output))

    def of_steps(self, steps: Iterable[Step], made: TensorType = UNKNOWN) -> float:
        """`made` stands for the tensors between the steps, of which no facts are known yet."""
        return sum(self._of_step(step, made) for step in steps if not _is_tiny(step))

    def _of_step(self, step: Step, made: TensorType) -> float:
        if step.twin is not None:
            return self.of_node(step.twin)
        if isinstance(x := step.inputs[0], ir.Value):
            return self.of(step.op_type, x)
        return self._target.cost(step.op_type, made.dtype, made.shape)

    def saving(self, patch: Patch) -> float:
        removed = removed_by(patch, self._facts)
        return sum(map(self.of_node, removed)) - self.of_steps(patch.steps())


def _is_tiny(step: Step) -> bool:
    """Whether a new step computes a shape, or takes the first element of each set."""
    made = [item.step for item in step.inputs if isinstance(item, Made)]
    if step.op_type in ("Concat", "Gather", "Max", "Mul") and step.twin is None:
        return any(map(_is_tiny, made))
    return step.op_type == "Shape" or (step.op_type == "Slice" and step.twin is None)


def removed_by(patch: Patch, facts: Facts) -> list[ir.Node]:
    return dying(patch.results, patch.inputs(), facts)


def dying(replaced: Iterable[ir.Value], kept: Iterable[ir.Value], facts: Facts) -> list[ir.Node]:
    """The nodes on activations that nothing needs once some values are replaced."""
    needed = set(map(facts.current, kept))
    producers = (facts.current(value).producer() for value in replaced)
    found = dict.fromkeys(node for node in producers if node is not None)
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
