"""Compute once what all layers read, such as a mask.

Each site is written with a copy of its own, so that its check starts from the model's own tensor.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import partial

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.patch import Constant, Made, Operand, Patch
from normfold.io import tensors
from normfold.passes.jobs import Context, Job, alone
from normfold.passes.lower.arranging import Lengths


class Shared:
    """For the sites of one pass, which all write one op."""

    def __init__(self, op_type: str) -> None:
        self._op_type = op_type
        self.lengths: Lengths = {}
        self.proposed: dict[int, Operand | None] = {}  # Inputs of the op in the latest proposal.
        self._copies: dict[Hashable, list[tuple[ir.Node, int, Made]]] = defaultdict(list)

    def note(self, job: Job) -> None:
        """For a job that the driver has done."""
        for node in job.added:
            for at, operand in self.proposed.items():
                if node.op_type == self._op_type and isinstance(operand, Made):
                    self._copies[node.graph, spelling(operand)].append((node, at, operand))

    def merges(self, context: Context) -> Iterator[Job]:
        order = {node: at for at, node in enumerate(context.nodes())}
        for copies in self._copies.values():
            copies.sort(key=lambda copy: order[copy[0]])
            if len(copies) > 1:
                patch = Patch({nodes.operand(node, at): copies[0][2] for node, at, _ in copies})
                yield Job(partial(alone, patch))


def spelling(operand: Operand | None) -> Hashable:
    """Equal for two operands that are written alike."""
    if isinstance(operand, Constant):
        array = tensors.read(operand.tensor)
        return array.dtype, array.shape, array.tobytes()
    if isinstance(operand, Made):
        step = operand.step
        return step.op_type, repr(step.attributes), operand.position, *map(spelling, step.inputs)
    return operand
