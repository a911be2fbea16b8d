"""Carry a channel affine upstream until linear ops absorb it."""

import itertools
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from normfold.analysis.affine import chains, crossings, picks
from normfold.analysis.affine.chains import IDENTITY, Chain, ChannelAffine
from normfold.analysis.affine.picks import KnownPicks, Picks
from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.facts.facts import Facts
from normfold.graph.patch import Made, Operand, copy_of, outputs_of
from normfold.io import tensors
from normfold.passes import weights
from normfold.passes.fold import absorb, companions
from normfold.passes.fold.companions import Companion
from normfold.remarks import Reason, Refusal

MAX_HOPS = 16  # Ops that an affine may cross; it bounds the search from each.
_JOINS = ("Add", "Sub", "Sum", "Mul", "Mean", "Max", "Min")


class Backward:
    """Carries one affine upstream, and builds the nodes that take it in.

    With `together`, chains on the other parts of a Split or a sliced tensor come along. Taking n
    of them one by one would rewrite all the parts and the weights n times.
    """

    def __init__(
        self, facts: Facts, barriers: set[ir.Node], known: KnownPicks, together: bool = False
    ) -> None:
        self._facts, self._barriers, self._known, self._together = facts, barriers, known, together
        self.companions: list[Chain] = []
        self.side_results: dict[ir.Value, Operand] = {}

    def carry(self, value: ir.Value, affine: ChannelAffine, hops: int = 0) -> Operand:
        """affine(value), made by changing what computes the value."""
        facts, node = self._facts, value.producer()
        if affine.is_identity:
            return value
        if (array := facts.small(value)) is not None:
            scale, shift = affine.broadcastable()
            return weights.rounded(array * scale + shift, absorb.float_type(value, facts))
        if node is not None and nodes.sole_reader(value) is None:
            if nodes.op(node) not in absorb.OF_OUTPUT:
                raise crossings.blocked_by(node)
            raise Refusal(
                Reason.ACTIVATION_SHARED,
                f"the output of the {node.op_type} before it is also needed as it is",
            )
        return self._into_producer(value, affine, hops)

    def _into_producer(self, value: ir.Value, affine: ChannelAffine, hops: int) -> Operand:
        facts, node = self._facts, value.producer()
        if node is None or node in self._barriers or hops > MAX_HOPS:
            raise crossings.blocked_by(None)
        kind = nodes.op(node)
        if kind in absorb.OF_OUTPUT:
            return absorb.OF_OUTPUT[kind](node, affine, facts)
        if link := chains.quiet_link(node, facts):
            if (both := link.affine.then(affine)) is None:
                raise crossings.blocked_by(node)
            return self.carry(link.input, both, hops + 1)
        if kind == "Concat":
            return self._concat(node, affine, hops + 1)
        if kind == "Split":
            return self._split(node, value, affine, hops + 1)
        if kind in _JOINS and facts.dtype(value) not in tensors.HALF_TYPES:
            return self._branches(node, affine, hops + 1)
        if (result := self._picked(value, affine, hops + 1)) is not None:
            return result
        run, moved = crossings.cross(node, affine, facts, forward=False)
        return copies(run, self.carry(nodes.operand(run[0]), moved, hops + 1))

    def _picked(self, part: ir.Value, affine: ChannelAffine, hops: int) -> Operand | None:
        """Through Slices and Gathers, if no other takes a channel that the affine changes."""
        facts, axis = self._facts, affine.axis
        known = None if axis is None else self._known.around(part, axis)
        if known is None or (alone := known.widened(part, affine)) is None:
            return None
        whole = facts.current(known.whole)
        if self._together and (refusal := self._refusal(whole, alone, hops)):
            raise refusal
        found = picks.picks_of(whole, known.axis, facts)
        if found is None or not found.widened(part, affine):
            return None
        if any(value in self.side_results for value in found.parts):
            return None
        others = self._picked_companions(found, part, hops) if self._together else {}
        self.companions += [other.chain for other in others.values()]
        affines = {part: affine} | {value: other.affine for value, other in others.items()}
        made = {whole: self._into_producer(whole, found.joined(affines), hops)}
        for node in found.pickers:
            made[node.outputs[0]] = copies([node], made[nodes.operand(node)])
        self._replace_parts({value: made[value] for value in found.parts}, part, others)
        return made[part]

    def _picked_companions(
        self, found: Picks, own: ir.Value, hops: int
    ) -> dict[ir.Value, Companion]:
        """Those that could each fold alone, so that one which cannot holds no other back."""
        others = self._companions_after([part for part in found.parts if part is not own])
        others = {part: item for part, item in others.items() if found.widened(part, item.affine)}

        def can_fold(*parts: ir.Value) -> bool:
            joined = found.joined({part: others[part].affine for part in parts})
            return self._refusal(found.whole, joined, hops) is None

        if not others or can_fold(*others):
            return others
        return {part: item for part, item in others.items() if can_fold(part)}

    def _refusal(self, whole: ir.Value, affine: ChannelAffine, hops: int) -> Refusal | None:
        try:
            Backward(self._facts, self._barriers, self._known)._into_producer(whole, affine, hops)
        except Refusal as refusal:
            return refusal
        return None

    def _concat(self, node: ir.Node, affine: ChannelAffine, hops: int) -> Operand:
        inputs, self._together = _distinct_operands(node), False  # The paths might meet again.
        return self._into_each(node, divided(affine, node, inputs, self._facts), hops)

    def _into_each(self, node: ir.Node, affines: list[ChannelAffine], hops: int) -> Operand:
        pairs = zip(nodes.operands(node), affines)
        changed = [self.carry(value, affine, hops) for value, affine in pairs]
        return Made(copy_of(node, dict(enumerate(changed))))

    def _split(self, node: ir.Node, value: ir.Value, affine: ChannelAffine, hops: int) -> Operand:
        axis = joining_axis(node, self._facts)
        if any(output in self.side_results for output in node.outputs):
            raise crossings.blocked_by(node)
        others = [output for output in node.outputs if output is not value]
        found = self._companions_after(others) if self._together else {}
        found = {part: item for part, item in found.items() if item.affine.runs_along(axis)}
        self.companions += [item.chain for item in found.values()]
        parts = {value: affine} | {part: item.affine for part, item in found.items()}
        whole = widened(parts, list(node.outputs), axis, self._facts)
        step = copy_of(node, {0: self.carry(nodes.operand(node), whole, hops)})
        self._replace_parts(outputs_of(step), value, found)
        return Made(step, value.index() or 0)

    def _companions_after(self, parts: list[ir.Value]) -> dict[ir.Value, Companion]:
        found = ((part, companions.behind(part, self._facts, self._barriers)) for part in parts)
        return {part: item for part, item in found if item is not None}

    def _replace_parts(
        self, made: dict[ir.Value, Operand], own: ir.Value, folded: dict[ir.Value, Companion]
    ) -> None:
        for part, new in made.items():
            if item := folded.get(part):
                self.side_results[item.chain.output] = copies(item.between, new)
            elif part is not own:
                self.side_results[part] = new

    def _branches(self, node: ir.Node, affine: ChannelAffine, hops: int) -> Operand:
        """A sum needs the scale in every branch and the shift in one; a product, one scale."""
        inputs, is_product = _distinct_operands(node), node.op_type == "Mul"
        refusal, self._together = crossings.blocked_by(node), False
        if (is_product and affine.shifts) or not all_span(inputs, affine, self._facts):
            raise refusal
        if node.op_type in ("Mean", "Max", "Min"):  # These need all of it in every branch.
            if node.op_type != "Mean" and not (affine.scale > 0).all():
                raise refusal
            return self._into_each(node, [affine] * len(inputs), hops)
        # With a scale in every branch, trying each for the shift would take exponential time.
        for chosen in range(len(inputs) if is_product or not affine.scales else 1):
            parts = [IDENTITY if is_product else affine.scale_only()] * len(inputs)
            sign = -1 if chosen and node.op_type == "Sub" else 1
            parts[chosen] = ChannelAffine(affine.scale, sign * affine.shift, affine.axis)
            before = dict(self.side_results)
            try:
                return self._into_each(node, parts, hops)
            except Refusal:
                self.side_results = before
        raise refusal


def _distinct_operands(node: ir.Node) -> list[ir.Value]:
    inputs = nodes.operands(node)
    if len(set(inputs)) < len(inputs):  # Its producer would have to be copied.
        raise crossings.blocked_by(node)
    return inputs


def copies(run: list[ir.Node], x: Operand) -> Operand:
    """Nodes in a row, on another input."""
    for node in run:
        x = Made(copy_of(node, {0: x}))
    return x


def joining_axis(node: ir.Node, facts: Facts) -> int:
    """The axis of a Concat or a Split, counted from the end."""
    if not (rank := facts.rank(nodes.operand(node))):
        raise crossings.blocked_by(node)
    return int(nodes.attribute(node, "axis", 0)) % rank - rank


def divided(
    affine: ChannelAffine, node: ir.Node, parts: list[ir.Value], facts: Facts
) -> list[ChannelAffine]:
    """An affine of the whole of a Concat or a Split, as one for each of its parts."""
    if affine.axis is None or affine.axis != joining_axis(node, facts):
        return [affine] * len(parts)
    return [affine.picked(span) for span in _spans(parts, affine.axis, facts)]


def _spans(parts: list[ir.Value], axis: int, facts: Facts) -> list[slice]:
    shapes = [facts.shape(part) or () for part in parts]
    lengths = dims.static(shape[axis] if len(shape) >= -axis else dims.fresh() for shape in shapes)
    if lengths is None or 0 in lengths:
        raise crossings.blocked_by(None)
    return [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(lengths)])]


def widened(
    own: Mapping[ir.Value, ChannelAffine], parts: list[ir.Value], axis: int, facts: Facts
) -> ChannelAffine:
    """The affines of some parts, as an affine of the whole that leaves the other parts alone."""
    if not all(affine.runs_along(axis) for affine in own.values()):
        raise crossings.blocked_by(None)
    spans = _spans(parts, axis, facts)
    scale, shift = np.ones(spans[-1].stop), np.zeros(spans[-1].stop)
    for part, span in zip(parts, spans):
        if part in own:
            scale[span], shift[span] = own[part].scale, own[part].shift
    return ChannelAffine.of(scale, shift, axis)


def all_span(values: list[ir.Value], affine: ChannelAffine, facts: Facts) -> bool:
    """Whether each value has the affine's axis in full, rather than by broadcast."""
    if affine.axis is None:
        return True
    shapes = [facts.shape(value) or () for value in values]
    return all(len(s) >= -affine.axis and s[affine.axis] == affine.scale.size for s in shapes)
