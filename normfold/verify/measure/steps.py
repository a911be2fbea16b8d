"""Have a candidate repeat the reference's steps with a state of its own, so that drift shows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from normfold.errors import RunError
from normfold.inputs.episodes import Episode, Script, best
from normfold.io import tensors
from normfold.options import Feeds
from normfold.progress import track
from normfold.records import Comparison, Fidelity, Generation, Verdict
from normfold.runners import rounding
from normfold.runners.runner import Runner, Stepper
from normfold.verify import limits
from normfold.verify.measure import figures, metrics
from normfold.verify.measure.metrics import Gap
from normfold.verify.outcome import Outcome, verdict_on
from normfold.verify.pair.side import Models

SCOPE = "steps"
_OWN_WAY = 1  # The lane on which a language model reads its own tokens.


@dataclass(eq=False)
class _Replay:
    """The candidate's outputs at each step, and the tokens that it chooses when left to itself."""

    episode: Episode
    outputs: list[Feeds]
    tokens: list[int]


class StepCheck:
    """`least_limit` is what an output that is not coarse may be off by in any case."""

    def __init__(self, models: Models, script: Script, least_limit: float) -> None:
        self._models, self._script, self._provider = models, script, models.new.provider
        self._least_limit = max(least_limit, metrics.WHOLE_MODEL_ERROR)
        self._settings, self._logits = models.new.settings, script.logits
        self._names = [name for name in script.episodes[0][0].outputs if name in models.new.outputs]
        self._jitter, self._moved = dict.fromkeys(self._names, 0.0), self._jitters()
        self._gaps, self._sums = cache(self._gaps_of), cache(self._sums_of)
        self.fidelity: dict[str, Fidelity] = {}

    def run(self) -> Outcome:
        outcome, script, replays = Outcome(), self._script, list[_Replay]()
        stage = f"Stepping the candidate on {self._provider}"
        try:
            with self._models.candidate.stepper(script.stepping.state.links) as stepper:
                for episode in track(script.episodes, stage, self._settings.progress):
                    replays.append(_Replay(episode, [], []))
                    self._replay(stepper, replays[-1])
        except RunError as error:
            place = self._place(len(replays) - 1, len(replays[-1].outputs)) if replays else "all"
            detail = f"the candidate does not run at {place}: {error}"
            return outcome.stop(self._provider, verdict_on(error), detail)
        outcome.comparisons = [self._compare(name, replays) for name in self._names]
        for name in self._names:
            sums = (step for replay in replays for step in self._sums(replay, name))
            self.fidelity[name] = figures.of_sums(name, self._provider, *sums)
        outcome.generations = list(map(self._generation, replays))
        return outcome

    def widest_limits(self) -> dict[str, float]:
        """For outputs that will be compared without their model."""
        return {name: min(self._limit(name, limits.CHAOS), limits.CHAOS) for name in self._names}

    def _replay(self, stepper: Stepper, replay: _Replay) -> None:
        script, logits, is_apart = self._script, self._logits, False
        for number, sample in enumerate(replay.episode):
            replay.outputs.append(outputs := script.step(stepper, sample.feeds))
            is_alike = self._is_alike(sample.outputs, outputs)
            if logits is None or is_apart or not is_alike or not outputs[logits].size:
                continue
            replay.tokens.append(int(best(outputs[logits])[0]))
            is_apart = replay.tokens[-1] != best(sample.outputs[logits])[0]
            feeds = sample.feeds
            for _ in replay.episode[number + 1 :] if is_apart and script.tokenizer else ():
                feeds = script.with_tokens(feeds, outputs[logits])
                outputs = script.step(stepper, feeds, _OWN_WAY)
                replay.tokens.append(int(best(outputs[logits])[0]))

    def _is_alike(self, expected: Feeds, actual: Feeds) -> bool:
        return all(np.shape(expected[name]) == np.shape(actual[name]) for name in self._names)

    def _place(self, episode: int, step: int) -> str:
        start = f" of start {episode + 1}" if self._script.episodes[1:] else ""
        return f"step {step + 1}{start}"

    def _sums_of(self, replay: _Replay, name: str) -> list[tensors.Array]:
        return [
            figures.sums_of(*own, is_logits=name == self._logits) for own in _pairs(replay, name)
        ]

    def _gaps_of(self, replay: _Replay, name: str) -> list[Gap]:
        """A step's error is a share of the largest value of all steps, as one may be near 0."""
        tolerance, pairs = self._settings.tolerance, list(_pairs(replay, name))
        gaps = [metrics.gap(old, new, tolerance) for old, new in pairs]
        if tolerance is None and all(tensors.is_float(old) and old.size for old, _ in pairs):
            scales = [metrics.scale_of(old) for old, _ in pairs]
            largest = max(scales)
            return [replace(g, error=g.error * own / largest) for g, own in zip(gaps, scales)]
        return gaps

    def _compare(self, name: str, replays: list[_Replay]) -> Comparison:
        subject = Comparison(SCOPE, name, self._provider, Verdict.INCONCLUSIVE)
        if any(tensors.has_nan(old) for replay in replays for old, _ in _pairs(replay, name)):
            return replace(subject, detail="the reference gives NaN or infinity")
        gaps = {
            self._place(episode, step): gap
            for episode, replay in enumerate(replays)
            for step, gap in enumerate(self._gaps(replay, name))
        }
        widest = metrics.widest(*gaps.values())
        if name in self._models.coarse and not widest.problem:
            return replace(subject, verdict=Verdict.AGREE)
        limit, units = 1.0, "in units of atol + rtol·|reference|"
        if self._settings.tolerance is None:
            limit, units = self._limit(name, 0 if widest.problem else widest.error), ""
            if limit > limits.CHAOS:
                return replace(subject, detail="the reference itself drifts by rounding alone")
        is_past = (place for place, gap in gaps.items() if gap.problem or gap.error > limit)
        first = "" if name in self._models.coarse else next(is_past, "")
        first = first or next((place for place, gap in gaps.items() if gap.problem), "")
        detail = metrics.joined(units, first and f"first at {first}")
        return metrics.judge(replace(subject, detail=detail), widest, limit)

    def _limit(self, name: str, error: float) -> float:
        """The jitter is measured only until it explains the `error`."""
        least = max(self._least_limit, self._script.limits.get(name, 0))
        while (limit := max(least, limits.JITTER_FACTOR * self._jitter[name])) < error:
            if next(self._moved, None) is None:
                break
        return limit

    def _jitters(self) -> Iterator[int]:
        script, rng = self._script, np.random.default_rng(self._settings.seed)
        for number, variant in enumerate(self._models.reference.variants(rng)):
            try:
                replay = self._nudged(variant, script.episodes[number % len(script.episodes)], rng)
            except RunError:
                continue
            for name, known in self._jitter.items():
                self._jitter[name] = max(known, metrics.widest(*self._gaps_of(replay, name)).error)
            yield number

    def _nudged(self, variant: Runner, episode: Episode, rng: np.random.Generator) -> _Replay:
        with variant.stepper(self._script.stepping.state.links) as stepper:
            feeds = (rounding.nudged_feeds(sample.feeds, rng) for sample in episode)
            return _Replay(episode, [self._script.step(stepper, own) for own in feeds], [])

    def _generation(self, replay: _Replay) -> Generation:
        gaps = zip(*(self._gaps(replay, name) for name in self._names))
        found = Generation(self._provider, [metrics.widest(*own).error for own in gaps])
        if (logits := self._logits) is None or not replay.tokens:
            return found
        steps = [figures.of_sums(logits, self._provider, own) for own in self._sums(replay, logits)]
        found.kl, found.top1 = [own.kl or 0 for own in steps], [own.top1 or 0 for own in steps]
        if tokenizer := self._script.tokenizer:
            ids = replay.episode[0].feeds[self._script.stepping.tokens]
            prompt = np.atleast_2d(ids)[0].tolist()
            chosen = [int(best(sample.outputs[logits])[0]) for sample in replay.episode]
            found.prompt = tokenizer.text(prompt)
            found.reference = tokenizer.text(chosen, prompt)
            found.candidate = tokenizer.text(replay.tokens, prompt)
        return found


def _pairs(replay: _Replay, name: str) -> Iterator[tuple[tensors.Array, tensors.Array]]:
    return ((old.outputs[name], new[name]) for old, new in zip(replay.episode, replay.outputs))
