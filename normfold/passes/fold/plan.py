"""Fold a chain of constant scales and shifts away, or else leave it in its cheapest form."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from normfold.analysis.affine import chains
from normfold.analysis.affine.chains import Chain, ChannelAffine
from normfold.analysis.affine.picks import KnownPicks
from normfold.graph import nodes
from normfold.graph.patch import Operand, Patch, make
from normfold.io import tensors
from normfold.passes import cost, weights
from normfold.passes.fold import absorb, int8
from normfold.passes.fold.backward import Backward
from normfold.passes.fold.forward import DeadEnds, Forward, max_shift
from normfold.passes.jobs import Context
from normfold.remarks import Reason, Refusal

# x·a + b == (x + b/a)·a rounds no worse, as long as b/a stays well inside the type's range.
_MAX_OFFSET = 1e4
_MAX_HALF_OFFSET = 1e2  # Likewise for float16, which ends at 65504.


@dataclass
class Fold:
    """What becomes of a chain: its patch, and why some of it is left, if any is."""

    patch: Patch | None
    remainder: Refusal | None


class Folder:
    """Plans the fold of each chain in one sweep over the graph, and remembers dead ends."""

    def __init__(self, context: Context, barriers: set[ir.Node]) -> None:
        self._facts, self._costs, self._barriers = context.facts, context.costs, barriers
        # No quantizer comes after a lowering.
        self._folds_any_scale = context.recipe.fold_scales or bool(context.target.own_ops)
        self._dead_ends: DeadEnds = {}
        self._picks = KnownPicks(context.facts)
        self._too_lossy: dict[Hashable, Refusal] = {}  # By the way and the value to replace.

    def fold(self, chain: Chain) -> Fold:
        refusals: list[Refusal] = []
        spellings = [*self._with_casts(chain), chain]
        if shift := chains.as_shift(chain, self._facts):
            if self._facts.dtype(chain.input) in tensors.HALF_TYPES:
                # Its steps are coarse, so a weight takes the rest if it can.
                spellings.append(shift)
            else:
                chain = spellings[-1] = shift
        for whole in spellings:
            if patch := self._first_gain(whole, (self._backward, self._forward), refusals):
                return Fold(patch, None)
        reason = next((r for r in refusals if r.reason is not Reason.NO_LINEAR_NEIGHBOUR), None)
        reason = reason or next(iter(refusals), None)
        reason = reason or Refusal(Reason.NO_FASTER_FORM, "folding it would remove no work")
        # Scalars at either end can go where the per-channel middle cannot.
        for is_first, way in ((True, self._backward), (False, self._forward)):
            part = chain.scalar_end(first=is_first)
            if part is None or len(part.links) == len(chain.links):
                continue
            if patch := self._first_gain(part, [way], []):
                return Fold(patch, reason)
        ways = [self._scale_forward, self._scale_backward] if self._may_split(chain, reason) else []
        # Other arithmetic that has no linear op to enter stays as its author wrote it.
        ways += [self._cheapest] if chain.is_like_a_norm else []
        return Fold(self._first_gain(chain, ways, []), reason)

    def _first_gain(
        self, chain: Chain, ways: Iterable[Callable[[Chain], Patch]], refusals: list[Refusal]
    ) -> Patch | None:
        for way in ways:
            try:
                is_judged = not self._folds_any_scale and int8.is_plain_scale(chain)
                patch = self._without_int8_loss(chain, way) if is_judged else way(chain)
            except Refusal as refusal:
                refusals.append(refusal)
                continue
            if self._costs.saving(patch) > cost.NOTICEABLE:
                return patch
        return None

    def _without_int8_loss(self, chain: Chain, way: Callable[[Chain], Patch]) -> Patch:
        """Scales that fold together are refused together."""
        if refusal := self._too_lossy.get((way, chain.output)):
            raise refusal.with_traceback(None)
        patch = way(chain)
        try:
            int8.require_no_loss(patch)
        except Refusal as loss:
            self._too_lossy |= {(way, value): loss for value in patch.results}
            raise
        return patch

    def _with_casts(self, chain: Chain) -> Iterator[Chain]:
        """A half-precision tensor that is widened only for the affine, and narrowed after it."""
        before, after = chain.input.producer(), nodes.sole_reader(chain.output)
        if before is None or after is None or {nodes.op(before), nodes.op(after)} - nodes.CASTS:
            return
        x, y, dtype = nodes.operand(before), after.outputs[0], self._facts.dtype
        widens = tensors.holds(dtype(chain.input), dtype(x))
        if widens and dtype(x) == dtype(y) and nodes.sole_reader(chain.input):
            yield replace(chain, input=x, output=y)

    def _may_split(self, chain: Chain, reason: Refusal) -> bool:
        if not (chain.affine.scales and chain.affine.shifts):
            return False
        if self._is_fastest_as_batch_norm(chain):
            return False
        return not chain.batch_norms or reason.reason is Reason.PADDING

    def _is_fastest_as_batch_norm(self, chain: Chain) -> bool:
        """Where one is faster than a Mul and an Add, it beats even an Add alone between Convs."""
        affine, price = chain.affine, partial(self._costs.of, x=chain.input)
        is_per_channel = affine.axis == 1 - (self._facts.rank(chain.input) or 0)
        is_cheaper = price("BatchNormalization") < price("Mul") + price("Add")
        return is_per_channel and affine.scales and affine.shifts and is_cheaper

    def _backward(self, chain: Chain, together: bool = True) -> Patch:
        backward = Backward(self._facts, self._barriers, self._picks, together)
        try:
            result = backward.carry(chain.input, chain.affine)
        except Refusal:
            if backward.companions:
                return self._backward(chain, together=False)
            raise
        return Patch({chain.output: result, **backward.side_results})

    def _forward(self, chain: Chain) -> Patch:
        return self._carry_forward(chain, lambda whole: (whole.input, whole.affine))

    def _scale_forward(self, chain: Chain) -> Patch:
        """A zero-padded Conv takes the scale, and the shift stays in front of it."""
        return self._carry_forward(chain, self._shift_then_scale)

    def _carry_forward(
        self, chain: Chain, moving: Callable[[Chain], tuple[Operand, ChannelAffine]]
    ) -> Patch:
        going_back: set[ir.Value] = set()  # Of chains that have a linear op of their own.

        def take(other: Chain) -> tuple[Operand, ChannelAffine] | None:
            if other.output in going_back:
                return None
            if patch := self._first_gain(other, (self._backward,), []):
                going_back.update(patch.results)
                return None
            with suppress(Refusal):
                return moving(other)
            return None

        for how in (take, None):
            forward = Forward(self._facts, self._barriers, self._dead_ends, how)
            try:
                forward.carry(chain.output, *moving(chain))
            except Refusal:
                if how is None or not forward.met_a_concat:
                    raise
            else:
                break
        return Patch(forward.results)

    def _shift_then_scale(self, chain: Chain) -> tuple[Operand, ChannelAffine]:
        affine, dtype = chain.affine, absorb.float_type(chain.input, self._facts)
        limit = _MAX_HALF_OFFSET if dtype in tensors.HALF_TYPES else _MAX_OFFSET
        if not affine.scale.all() or (np.abs(affine.shift) > limit * np.abs(affine.scale)).any():
            raise Refusal(Reason.ILL_CONDITIONED, "a scale is zero or tiny beside its shift")
        offset = ChannelAffine.of(1.0, affine.shift / affine.scale, affine.axis)
        return absorb.plain(chain.input, offset, dtype), affine.scale_only()

    def _scale_backward(self, chain: Chain) -> Patch:
        patch = self._backward(replace(chain, affine=chain.affine.scale_only()))
        dtype, scaled = absorb.float_type(chain.input, self._facts), patch.results[chain.output]
        patch.results[chain.output] = absorb.plain(scaled, chain.affine.shift_only(), dtype)
        return patch

    def _cheapest(self, chain: Chain) -> Patch:
        affine, dtype = chain.affine, absorb.float_type(chain.input, self._facts)
        if chain.links[1:] and np.abs(affine.shift).max() > max_shift(dtype):
            raise Refusal(Reason.ILL_CONDITIONED, "scaling before centring would lose precision")
        rank = self._facts.rank(chain.input) or 0
        was_one = chain.batch_norms and affine.scales and affine.axis == 1 - rank
        if was_one or self._is_fastest_as_batch_norm(chain):
            zeros = np.zeros_like(affine.scale)
            # A variance and an epsilon that add up to exactly 1, with an epsilon that cuDNN takes.
            vectors = affine.scale, affine.shift, zeros, zeros + (1 - 2**-8)
            parameters = [weights.rounded(vector, dtype) for vector in vectors]
            result: Operand = make("BatchNormalization", chain.input, *parameters, epsilon=2**-8)
        else:
            result = absorb.plain(chain.input, affine, dtype)
        return Patch({chain.output: result})
