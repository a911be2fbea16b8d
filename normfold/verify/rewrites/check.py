"""Check a patch alone, before it is applied. This needs no valid input for the whole model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from normfold import providers
from normfold.errors import RunError
from normfold.graph import patch_pieces
from normfold.graph.editable_model import EditableModel
from normfold.graph.facts.exactness import Exactness
from normfold.graph.patch import Patch
from normfold.graph.patch_pieces import PatchPieces, Sizes
from normfold.io import tensors
from normfold.io.stored_model import StoredModel
from normfold.options import Feeds
from normfold.records import Comparison, Verdict
from normfold.runners.model import ModelRunner
from normfold.runners.runtime import Runtime
from normfold.targets import catalog
from normfold.targets.target import Target
from normfold.verify.inputs import probes
from normfold.verify.measure import formats, metrics
from normfold.verify.measure.pieces import (
    ReferenceFails,
    compare_pieces,
    extremes,
    gaps_side_by_side,
)
from normfold.verify.rewrites.observed import Observed
from normfold.verify.rewrites.real_values import RealValues

_MAX_TOGETHER = 1 << 26  # Elements of all the probes in one session.


class _Trial(NamedTuple):
    """The old and the new piece at some sizes, and the inputs to run them on."""

    pieces: tuple[StoredModel, StoredModel]
    samples: list[Feeds]

    @property
    def elements(self) -> int:
        return sum(array.size for feeds in self.samples for array in feeds.values())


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
            pieces = cut.old(sizes), cut.new(sizes, None)
            old, new = (self._runtime.run(piece, provider, [feeds])[0] for piece in pieces)
        except RunError:
            return None
        gap = metrics.gap(list(old.values()), list(new.values()))
        limit = formats.limit(pieces[0])
        return metrics.judge(_subject(cut, provider), gap, limit)

    def _together(
        self, cuts: list[PatchPieces], provider: str, opset: int | None
    ) -> dict[PatchPieces, Comparison]:
        """Those that pass in one session for all. The others then get a closer look alone."""
        trials = {cut: next(self._trials(cut, opset), None) for cut in cuts if not cut.new_norms}
        ready = {cut: trial for cut, trial in trials.items() if trial is not None}
        if not ready or sum(trial.elements for trial in ready.values()) > _MAX_TOGETHER:
            return {}
        pairs = [trial.pieces for trial in ready.values()]
        runner = ModelRunner(self._runtime, provider, pairs[0][0])
        try:
            gaps = gaps_side_by_side(runner, pairs, [trial.samples for trial in ready.values()])
        except RunError:  # One of them does not take its first probes.
            return {}
        limits = (formats.limit(old) for old, _ in pairs)
        return {
            cut: metrics.judge(_subject(cut, provider), gap, limit)
            for cut, gap, limit in zip(ready, gaps, limits)
            if gap.error <= limit
        }

    def _alone(self, cut: PatchPieces, provider: str, opset: int | None) -> Comparison:
        subject = _subject(cut, provider)
        is_typed = all(map(self._facts.dtype, cut.inputs))
        limit = patch_pieces.MAX_PROBE_ELEMENTS
        why = (
            f"its input has more than {limit} elements"
            if is_typed
            else "the type of its input is unknown"
        )
        for trial in self._trials(cut, opset):
            try:
                return self._compare(cut, trial, provider)
            except ReferenceFails as error:
                why = str(error)
            except RunError as error:
                return replace(subject, detail=str(error))
        return replace(subject, detail=why)

    def _trials(self, cut: PatchPieces, opset: int | None) -> Iterator[_Trial]:
        """One after another, until the old piece accepts one."""
        seed = self._runtime.settings.seed
        attempts = cut.attempts(self._observed.sizes(cut.inputs))
        for sizes, crop in attempts if all(map(self._facts.dtype, cut.inputs)) else ():
            if (blank := cut.blank_inputs(sizes, crop)) is None:
                continue
            pieces = cut.old(sizes), cut.new(sizes, opset)
            floats = [name for name, array in blank.items() if tensors.is_float(array)]
            for first, *others in probes.integer_choices(blank, pieces[0], seed):
                samples = probes.probes(blank | first, floats, pieces, seed) or [blank | first]
                yield _Trial(pieces, samples + [samples[0] | integers for integers in others])

    def _compare(self, cut: PatchPieces, trial: _Trial, provider: str) -> Comparison:
        subject = _subject(cut, provider)
        old, new = (ModelRunner(self._runtime, provider, piece) for piece in trial.pieces)
        hard = []
        if cut.new_norms and cut.new_norms.isdisjoint(self._unstable_ops):
            base = formats.limit(old.model)
            may_be_flat = all(map(self._exactness.may_be_exact, cut.inputs))
            hard = extremes(trial.samples[0], base, may_be_flat=may_be_flat)
        return compare_pieces((old, new), (trial.samples, trial.samples), subject, hard=hard)[0]


def _subject(cut: PatchPieces, provider: str) -> Comparison:
    return Comparison(
        "rewrite", cut.outputs[0].name or "", providers.of(provider).name, Verdict.INCONCLUSIVE
    )
