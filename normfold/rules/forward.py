"""Carry a channel affine downstream until linear ops absorb it."""

import numpy as np
import onnx_ir as ir

from normfold.analysis import affines, crossings
from normfold.analysis.affines import ChannelAffine
from normfold.graph import nodes, tensors
from normfold.graph.facts import Facts
from normfold.graph.patch import Made, Operand, copy_of
from normfold.remarks import Reason, Refusal
from normfold.rules import absorb
from normfold.rules.backward import MAX_HOPS, copies, joining_axis, spans, widened


def max_shift(dtype: ir.DataType | None) -> float:
    """A shift that is applied after the weights must cancel there, and costs precision."""
    return 8.0 if dtype in tensors.HALF_TYPES else 256.0


class Forward:
    def __init__(self, facts: Facts, barriers: set[ir.Node]) -> None:
        self._facts = facts
        self._visited = set(barriers)
        self.results: dict[ir.Value, Operand] = {}

    def carry(self, value: ir.Value, x: Operand, affine: ChannelAffine, hops: int = 0) -> None:
        """Given value == affine(x), make every reader of the value read x instead."""
        readers = nodes.readers(value)
        if value.is_graph_output() or not readers or hops > MAX_HOPS:
            raise crossings.blocked_by(None)
        for node in readers:
            if node in self._visited or node.graph is not value.graph:
                raise crossings.blocked_by(None)
            self._visited.add(node)
            self._enter(node, value, x, affine, hops + 1)

    def _enter(
        self, node: ir.Node, value: ir.Value, x: Operand, affine: ChannelAffine, hops: int
    ) -> None:
        facts, kind, output = self._facts, nodes.op(node), node.outputs[0]
        places = {index: x for index, item in enumerate(node.inputs) if item is value}
        is_half = facts.dtype(value) in tensors.HALF_TYPES
        if link := affines.quiet_link(node, facts):
            if (both := affine.then(link.affine)) is None:
                raise crossings.blocked_by(node)
            self.carry(output, x, both, hops)
        elif kind == "Concat":
            whole = widened(affine, nodes.operands(node), value, joining_axis(node, facts), facts)
            self.carry(output, Made(copy_of(node, places)), whole, hops)
        elif kind == "Mul" and len(places) == 1 and not affine.shifts and not is_half:
            self.carry(output, Made(copy_of(node, places)), affine, hops)
        elif list(places) != [0]:
            raise crossings.blocked_by(node)
        elif kind in absorb.OF_INPUT:
            self._absorb(node, x, affine)
        elif kind == "Split":
            self._split(node, x, affine, hops)
        else:
            run, moved = crossings.cross(node, affine, facts, forward=True)
            self.carry(run[-1].outputs[0], copies(run, x), moved, hops)

    def _split(self, node: ir.Node, x: Operand, affine: ChannelAffine, hops: int) -> None:
        step, outputs = copy_of(node, {0: x}), list(node.outputs)
        parts = [affine] * len(outputs)
        if affine.axis is not None and affine.axis == joining_axis(node, self._facts):
            parts = [affine.part(*span) for span in spans(outputs, affine.axis, self._facts)]
        for index, (output, part) in enumerate(zip(outputs, parts)):
            if part.is_identity:
                self.results[output] = Made(step, index)
            elif nodes.is_used(output):
                self.carry(output, Made(step, index), part, hops)

    def _absorb(self, node: ir.Node, x: Operand, affine: ChannelAffine) -> None:
        made, offset = absorb.OF_INPUT[node.op_type](node, x, affine, self._facts)
        if (largest := np.abs(affine.shift).max()) > max_shift(self._facts.dtype(node.outputs[0])):
            raise Refusal(
                Reason.ILL_CONDITIONED,
                f"its shift of {largest:.3g} would have to cancel inside the {node.op_type}",
            )
        output = node.outputs[0]
        bias = affines.quiet_link(nodes.sole_reader(output), self._facts) if offset.shifts else None
        if bias and bias.node not in self._visited and (both := offset.then(bias.affine)):
            output, offset = bias.node.outputs[0], both
        self.results[output] = absorb.plain(made, offset, absorb.float_type(output, self._facts))
