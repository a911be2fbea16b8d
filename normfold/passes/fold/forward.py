"""Carry a channel affine downstream until linear ops absorb it."""

from collections.abc import Callable, Hashable
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from normfold.analysis.affine import chains, crossings
from normfold.analysis.affine.chains import Chain, ChannelAffine
from normfold.graph import nodes
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Made, Operand, copy_of
from normfold.io import tensors
from normfold.passes.fold import absorb
from normfold.passes.fold.backward import MAX_HOPS, copies, divided, joining_axis, widened
from normfold.remarks import Reason, Refusal

Take: TypeAlias = Callable[[Chain], tuple[Operand, ChannelAffine] | None]
"""A chain as an operand and the affine of it that is to move on; None if the chain stays."""
DeadEnds: TypeAlias = dict[Hashable, Refusal]


def max_shift(dtype: ir.DataType | None) -> float:
    """A shift that is applied after the weights must cancel there, and costs precision."""
    return 8.0 if dtype in tensors.HALF_TYPES else 256.0


class Forward:
    """Carries one affine downstream, and builds the nodes that take it in.

    With `take`, chains on the other parts of a Concat come along. Taking n of them one by one would
    rewrite the Concat and its weights n times. `dead_ends` remembers where an affine of some kind
    was refused, so that the n do not all try again.
    """

    def __init__(
        self, facts: Facts, barriers: set[ir.Node], dead_ends: DeadEnds, take: Take | None = None
    ) -> None:
        self._facts, self._barriers, self._dead_ends, self._take = facts, barriers, dead_ends, take
        self._visited: set[ir.Node] = set()
        self.met_a_concat = False
        self.results: dict[ir.Value, Operand] = {}

    def carry(self, value: ir.Value, x: Operand, affine: ChannelAffine, hops: int = 0) -> None:
        """Given value == affine(x), make every reader of the value read x instead."""
        readers = nodes.readers(value)
        if value.is_graph_output() or not readers or hops > MAX_HOPS:
            raise crossings.blocked_by(None)
        for node in readers:
            if self._is_closed(node) or node.graph is not value.graph:
                raise crossings.blocked_by(None)
            self._visited.add(node)
            self._enter(node, value, x, affine, hops + 1)

    def _enter(
        self, node: ir.Node, value: ir.Value, x: Operand, affine: ChannelAffine, hops: int
    ) -> None:
        facts, kind, output = self._facts, nodes.op(node), node.outputs[0]
        if kind == "Concat":
            self._concat(node, value, x, affine, hops)
            return
        places = {index: x for index, item in enumerate(node.inputs) if item is value}
        is_half = facts.dtype(value) in tensors.HALF_TYPES
        if link := chains.quiet_link(node, facts):
            if (both := affine.then(link.affine)) is None:
                raise crossings.blocked_by(node)
            self.carry(output, x, both, hops)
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

    def _is_closed(self, node: ir.Node) -> bool:
        return node in self._visited or node in self._barriers

    def _concat(
        self, node: ir.Node, value: ir.Value, x: Operand, affine: ChannelAffine, hops: int
    ) -> None:
        facts, axis = self._facts, joining_axis(node, self._facts)
        self.met_a_concat = True
        is_first = len(self._visited) == 1  # Further on, other paths may run into this one.
        kind = node, affine.axis, affine.shifts, bool((affine.scale > 0).all()), bool(self._take)
        if is_first and kind in self._dead_ends:
            raise self._dead_ends[kind].with_traceback(None)
        parts, inputs = {value: affine}, {value: x}
        for other in dict.fromkeys(nodes.operands(node)):
            if other is value or self._take is None or not is_first:
                continue
            chain = chains.chain_before(other, facts, self._barriers)
            if chain and chain.affine.runs_along(axis) and (taken := self._take(chain)):
                inputs[other], parts[other] = taken
                self._visited.update(link.node for link in chain.links)
        places = {i: inputs[item] for i, item in enumerate(node.inputs) if item in inputs}
        try:
            whole = widened(parts, nodes.operands(node), axis, facts)
            self.carry(node.outputs[0], Made(copy_of(node, places)), whole, hops)
        except Refusal as refusal:
            if is_first and refusal.reason is not Reason.ILL_CONDITIONED:
                self._dead_ends[kind] = refusal
            raise

    def _split(self, node: ir.Node, x: Operand, affine: ChannelAffine, hops: int) -> None:
        step, outputs = copy_of(node, {0: x}), list(node.outputs)
        parts = divided(affine, node, outputs, self._facts)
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
        bias = chains.quiet_link(nodes.sole_reader(output), self._facts) if offset.shifts else None
        if bias and not self._is_closed(bias.node) and (both := offset.then(bias.affine)):
            output, offset = bias.node.outputs[0], both
        self.results[output] = absorb.plain(made, offset, absorb.float_type(output, self._facts))
