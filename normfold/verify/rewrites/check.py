"""Check a patch alone, before it is applied. This needs no valid input for the whole model."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, cycle, islice, pairwise

import numpy as np

from normfold import providers
from normfold.errors import RunError
from normfold.graph import patch_pieces
from normfold.graph.editable_model import EditableModel
from normfold.graph.extract import side_by_side
from normfold.graph.facts.exactness import Exactness
from normfold.graph.patch import Patch
from normfold.graph.patch_pieces import PatchPieces, Sizes
from normfold.io import tensors
from normfold.options import Feeds
from normfold.records import Comparison, Verdict
from normfold.runners.model import ModelRunner
from normfold.runners.runtime import Runtime
from normfold.targets import catalog
from normfold.targets.target import Target
from normfold.verify import limits
from normfold.verify.inputs import probes
from normfold.verify.inputs.probes import Probes
from normfold.verify.measure import formats, metrics, pieces
from normfold.verify.measure.metrics import Gap
from normfold.verify.measure.pieces import Extreme, Trial
from normfold.verify.rewrites.observed import Observed
from normfold.verify.rewrites.real_values import RealValues

_MAX_TOGETHER = 1 << 26  # Elements of all the probes in one session.


class RewriteCheck:
    """Checks the patches for one model."""

    def __init__(
        self, model: EditableModel, runtime: Runtime, exactness: Exactness, target: Target
    ) -> None:
        self._workspace, self._facts, self._runtime = model, model.facts, runtime
        self._exactness, self._target = exactness, target

    @cached_property
    def _observed(self) -> Observed:
        return Observed(self._workspace, self._runtime)

    @cached_property
    def _unstable_ops(self) -> frozenset[str]:
        """These are known to fail on extreme inputs, and are written where none can come."""
        runtime = self._runtime
        checker = catalog.for_checks(runtime.settings.providers, runtime.installed("onnxruntime"))
        return self._target.unstable_ops | checker.unstable_ops

    def run(
        self, patches: list[Patch], provider: str, opset: int | None = None
    ) -> Iterator[Comparison]:
        """`opset` is the one that the patches are written for, if the model lacks it as yet."""
        cuts = [PatchPieces(patch, self._facts) for patch in patches]
        passed = self._together(cuts, provider, opset) if len(cuts) > 1 else {}
        for patch, cut in zip(patches, cuts):
            subject = _subject(cut, provider)
            if mistake := self._observed.contradiction(cut.values(), patch.assumed):
                yield replace(subject, verdict=Verdict.DIFFER, detail=mistake)
            else:
                yield passed.get(cut) or self._alone(cut, provider, opset)

    def on_real_values(self, patch: Patch, provider: str, real: RealValues) -> Comparison | None:
        """Without the allowance for ill-conditioned pieces. None if it cannot be run on them."""
        cut, sizes = PatchPieces(patch, self._facts), Sizes((), 1, 0)
        try:
            feeds = real.of(value.name or "" for value in cut.inputs)
            sizes.lists = real.of(value.name or "" for value in cut.size_lists)
            old, new = self._pieces(cut, sizes, provider, None)
            gap = metrics.gap(pieces.outputs(old, [feeds]), pieces.outputs(new, [feeds]))
        except RunError:
            return None
        return metrics.judge(_subject(cut, provider), gap, formats.limit(old.model))

    def _together(
        self, cuts: list[PatchPieces], provider: str, opset: int | None
    ) -> dict[PatchPieces, Comparison]:
        """Those that pass in one session for all. The others then get a closer look alone."""
        plain = (cut for cut in cuts if not cut.new_norms)
        trials = {
            cut: own for cut in plain for own in islice(self._trials(cut, provider, opset), 1)
        }
        arrays = (a for own in trials.values() for feeds in own.samples for a in feeds.values())
        if trials and sum(array.size for array in arrays) <= _MAX_TOGETHER:
            with suppress(RunError):  # One of them does not take its first probes.
                return {
                    cut: metrics.judge(_subject(cut, provider), gap, own.limit)
                    for (cut, own), gap in zip(trials.items(), _gaps_together([*trials.values()]))
                    if gap.error <= own.limit
                }
        return {}

    def _alone(self, cut: PatchPieces, provider: str, opset: int | None) -> Comparison:
        subject = _subject(cut, provider)
        if not all(map(self._facts.dtype, cut.inputs)):
            return replace(subject, detail="the type of its input is unknown")
        too_large = f"its input has more than {patch_pieces.MAX_PROBE_ELEMENTS} elements"
        try:
            found = pieces.compare(self._trials(cut, provider, opset), subject, too_large)[0]
            if found.verdict is not Verdict.AGREE:
                return found
            empty = pieces.compare(self._trials(cut, provider, opset, cut.emptied()), subject)[0]
            return empty if empty.verdict is Verdict.DIFFER else found
        except RunError as error:
            return replace(subject, detail=str(error))

    def _pieces(
        self, cut: PatchPieces, sizes: Sizes, provider: str, opset: int | None
    ) -> list[ModelRunner]:
        both = cut.old(sizes), cut.new(sizes, opset)
        return [ModelRunner(self._runtime, provider, piece) for piece in both]

    def _trials(
        self,
        cut: PatchPieces,
        provider: str,
        opset: int | None,
        attempts: Iterator[tuple[Sizes, bool]] | None = None,
    ) -> Iterator[Trial]:
        seed = self._runtime.settings.seed
        attempts = attempts or cut.attempts(self._observed.sizes(cut.inputs))
        masks = {value.name or "": fills for value, fills in cut.probing.masks.items()}
        for sizes, crop in attempts if all(map(self._facts.dtype, cut.inputs)) else ():
            if (blank := cut.blank_inputs(sizes, crop)) is None:
                continue
            old, new = self._pieces(cut, sizes, provider, opset)
            limit = formats.limit(old.model)  # The new piece may be more exact.
            floats = [name for name, array in blank.items() if tensors.is_float(array)]
            for first, *others in probes.integer_choices(blank, old.model, seed):
                like = blank | first
                samples = Probes(like, floats, seed).noise((old.model, new.model)) or [like]
                samples += [samples[0] | integers for integers in others]
                samples += probes.padded(samples[0], masks)
                hard = list(self._extremes(cut, samples[0], floats, limit))
                yield Trial(old, new, samples, samples, limit, hard=hard)

    def _extremes(
        self, cut: PatchPieces, noise: Feeds, floats: list[str], limit: float
    ) -> Iterator[Extreme]:
        """Far from zero, a variance that is taken as E[x²] − E[x]² is off by 1e-3 and more."""
        if not cut.new_norms or not cut.new_norms.isdisjoint(self._unstable_ops):
            return
        offset = {n: noise[n] + np.asarray(limits.FAR_MORE, noise[n].dtype) for n in floats}
        yield Extreme("far from zero", noise | offset, limit * limits.FAR_MORE)
        if all(map(self._exactness.may_be_exact, cut.inputs)):
            white = {name: np.full_like(noise[name], probes.WHITE) for name in floats}
            yield Extreme("on a flat input", noise | white, limit)


def _gaps_together(trials: list[Trial]) -> Iterator[Gap]:
    """The widest of each, from one session for each side."""
    rounds: list[Feeds] = [{} for _ in range(max(len(own.samples) for own in trials))]
    for index, own in enumerate(trials):
        for feeds, sample in zip(rounds, cycle(own.samples)):
            feeds.update((f"{index}/{name}", value) for name, value in sample.items())
    sides = [own.old.model for own in trials], [own.new.model for own in trials]
    old, new = (pieces.outputs(trials[0].old.of(side_by_side(side)), rounds) for side in sides)
    for start, end in pairwise([0, *accumulate(len(p.proto.graph.output) for p in sides[0])]):
        runs = ((a[start:end], b[start:end]) for a, b in zip(old, new))
        usable = [metrics.gap(a, b) for a, b in runs if not tensors.has_nan(a)]
        yield metrics.widest(*usable) if usable else Gap(math.inf)


def _subject(cut: PatchPieces, provider: str) -> Comparison:
    name = cut.outputs[0].name or ""
    return Comparison("rewrite", name, providers.of(provider).name, Verdict.INCONCLUSIVE)
