"""Compute once what all layers read, such as a mask.

Each site is written with a copy of its own, so that its check starts from the model's own tensor.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import partial

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.patch import Constant, Made, Operand, Patch, Step
from normfold.io import tensors
from normfold.passes.jobs import Context, Job, alone
from normfold.passes.lower.arranging import Lengths


class Shared:
    """For the sites of one pass."""

    def __init__(self) -> None:
        self.lengths: Lengths = {}
        self._steps: list[Step] = []
        self._offered: list[Made] = []
        self._copies: dict[Hashable, dict[ir.Value, Made]] = defaultdict(dict)

    def offer(self, patch: Patch, operands: Iterable[Operand | None]) -> Patch:
        """The patch for a site, and its operands that other sites may have too."""
        self._steps = patch.steps()
        made = (item for item in (*self.lengths.values(), *operands) if isinstance(item, Made))
        self._offered = [item for item in made if item.step in self._steps]
        return patch

    def note(self, job: Job) -> None:
        """For the job of the latest offer, once the driver has done it."""
        written = dict(zip(self._steps, job.added))
        for operand in self._offered if job.added else ():
            value = written[operand.step].outputs[operand.position]
            self._copies[value.graph, spelling(operand)][value] = operand

    def merges(self, context: Context) -> Iterator[Job]:
        order = {value: at for at, node in enumerate(context.nodes()) for value in node.outputs}
        for copies in self._copies.values():
            values = sorted(filter(nodes.is_alive, copies), key=order.__getitem__)
            if len(values) > 1:
                yield Job(partial(alone, Patch(dict.fromkeys(values, copies[values[0]]))))


def spelling(operand: Operand | None) -> Hashable:
    """Equal for two operands that are written alike."""
    if isinstance(operand, Constant):
        array = tensors.read(operand.tensor)
        return array.dtype, array.shape, array.tobytes()
    if isinstance(operand, Made):
        step = operand.step
        return step.op_type, repr(step.attributes), operand.position, *map(spelling, step.inputs)
    return operand
