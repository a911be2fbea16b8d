"""Make up inputs for a model with a state. The state comes from the model's own earlier steps."""

import math
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from itertools import product

import numpy as np

from normfold.errors import Crash, OutOfMemory, RunError
from normfold.graph.dataflow import Dataflow, flattened
from normfold.inputs import state
from normfold.inputs.generate import ACTIVATION_BUDGET, MAX_GENERATED_ELEMENTS, SAMPLES, Generator
from normfold.inputs.sizes import LONG, POSITION_LIMITS, Family, Implied, Shapes, long_lengths
from normfold.inputs.stepping import Span, Stepping
from normfold.io import tensors
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import Array
from normfold.ops import table
from normfold.options import Feeds, Settings
from normfold.runners.child.carrying import handed_on
from normfold.runners.runner import Running

# The past and what is new, in each usual sample. The second is the first step of a generation.
_USUAL = ((12, 8), (0, 8), (16, 12), (13, 1))
_WARM_UP = 4  # Steps from noise to a state of a fixed size, which may keep some of it.
_MOST_MADE = max(past for past, _ in _USUAL)  # Positions of a cache that the model makes itself.
_HEAD_SIZES = (1, *range(8, 257, 8))  # For an open size that only the state has.
_COPIES = 4  # Of a cache in one run: it goes in and comes out, and an attention may repeat it.


def generator(model: StoredModel, settings: Settings, implied: Implied) -> Generator:
    if found := state.of(model.proto, settings.state):
        return StepGenerator(model, settings, implied, Stepping(model, found))
    return Generator(model, settings, implied)


class StepGenerator(Generator):
    """A state that is longer than any that the model has made repeats one that it has."""

    def __init__(
        self, model: StoredModel, settings: Settings, implied: Implied, stepping: Stepping
    ) -> None:
        super().__init__(model, settings, implied)
        self.stepping, self._made, self._carried = stepping, Feeds(), stepping.carried
        self._own_sizes: dict[int, int | None] = {}  # By the id of each family.
        axes = ((name, *axis) for name, own in stepping.spans.items() for axis in own.items())
        pins = ((span, self._pin(name, at)) for name, at, span in axes)
        self._pinned = {span: size for span, size in pins if size is not None}
        self._grows = bool(stepping.state.grows) and not {Span.PAST, Span.ALL} <= {*self._pinned}

    def _pin(self, name: str, axis: int) -> int | None:
        """The size that --shape gives that axis."""
        if name in self._settings.shapes:
            return self._settings.shapes[name][axis]
        return self._settings.sizes.get(str(self.stepping.dims[name][axis]))

    def _resized(self, shapes: Shapes, past: int, new: int) -> Shapes:
        """As far as --shape permits."""
        whole = self._pinned.get(Span.ALL)
        new = self._pinned.get(Span.NEW, min(new, whole or new))
        past = self._pinned.get(Span.PAST, past if whole is None else max(whole - new, 0))
        return self.stepping.resized(shapes, past, new)

    def first_step(self, given: Feeds) -> Feeds:
        """After `samples`: the `given` inputs, with an empty state and all else that they need."""
        stepping, usual = self.stepping, self._accepted.first
        own = {name: np.shape(value) for name, value in given.items()}
        sizes = {dim: n for name in own for dim, n in zip(stepping.dims[name], own[name]) if dim}
        if stepping.driver in own:  # Inputs share their batch, whether it has a name or not.
            sizes[""] = own[stepping.driver][0]
        shapes = {
            name: tuple(
                sizes.get(dim, size) if dim or not at else size
                for at, (dim, size) in enumerate(zip(stepping.dims[name], shape))
            )
            or shape
            for name, shape in usual.items()
        }
        past = stepping.length(own, Span.PAST) if stepping.carried <= own.keys() else 0
        new = stepping.length(shapes | {k: own[k] for k in stepping.fresh if k in own}, Span.NEW)
        shapes = stepping.resized(shapes | own, past, new)
        feeds = self.feeds(stepping.fitted(shapes, self._own_sizes.get(id(self._accepted))), 1)
        return self._emptied(feeds) | given

    def fresh(self, number: int) -> Feeds:
        """After `samples`: the inputs that are new in each step."""
        feeds = self.feeds(self._accepted.first, SAMPLES + number)
        return {name: feeds[name] for name in self.stepping.fresh}

    def extremes(self) -> list[list[Feeds]]:
        """Also with noise for a state, as what looks like one may be data."""
        found, shapes = super().extremes(), self._accepted.first
        if not self.stepping.state.grows:
            found.append([self._emptied(self.feeds(shapes, 1))])
        return [*found, [self._with_states(Feeds(), shapes, 1)]]

    def _emptied(self, feeds: Feeds) -> Feeds:
        return feeds | {name: np.zeros_like(feeds[name]) for name in self.stepping.carried}

    def _guesses(self) -> Iterator[Family]:
        """If no step works out, the inputs are made up as those of any other model."""
        plain, seen = list(super()._guesses()), list[Shapes]()
        for own_size in (None, *_HEAD_SIZES):
            for family in plain[:1] if own_size else plain:
                for own in self._families(family, partial(self._fitted, own_size=own_size), seen):
                    seen.append(own.first)
                    self._own_sizes[id(own)] = own_size
                    yield own
        yield from (family for family in plain if family.first not in seen)

    def _fitted(self, shapes: Shapes, own_size: int | None) -> Shapes:
        """Less the sizes that the user or the weights have fixed."""
        fitted, implied = self.stepping.fitted(shapes, own_size), self._implied.by_weights

        def is_fixed(name: str, at: int) -> bool:
            return self._pin(name, at) is not None or bool(implied.get(name, {}).get(at))

        return shapes | {
            name: tuple((shapes if is_fixed(name, at) else fitted)[name][at] for at in range(rank))
            for name in self.stepping.carried
            if (rank := len(self.stepping.dims[name]))
        }

    def _families(
        self, plain: Family, fit: Callable[[Shapes], Shapes], seen: list[Shapes]
    ) -> Iterator[Family]:
        sized = plain.sized
        assert sized is not None
        if not self._grows and fit(plain.first) not in seen:
            usual, extremes = ([list(map(fit, own)) for own in cases] for cases in plain[:2])
            longer = list(map(fit, plain.longer))
            yield Family(usual, extremes, lambda *own: fit(sized(*own)), plain.length, longer)
        if not self._grows:
            return
        # Some take one token at a time, or several only for one request.
        of_batch = cache(lambda batch: fit(sized(batch, plain.length)))
        for most_new, base in product((MAX_GENERATED_ELEMENTS, 1), (fit(plain.first), of_batch(1))):
            if self._resized(base, _USUAL[0][0], min(_USUAL[0][1], most_new)) not in seen:
                yield self._growing(base, most_new, of_batch)

    def _growing(self, base: Shapes, most_new: int, of_batch: Callable[[int], Shapes]) -> Family:
        def at(shapes: Shapes, past: int, new: int) -> Shapes:
            return self._resized(shapes, past, min(new, most_new))

        (past, new), single = _USUAL[0], of_batch(1)
        one_position = self.stepping.resized(single, 1, 1)
        extremes = [
            [at(single, 0, 1)],
            [at(single, 0, length) for length in LONG],
            [at(single, length - 1, 1) for length in self._longest(one_position)],
        ]
        return Family(
            [[at(base, *own), at(base, past, new)] for own in _USUAL],
            extremes,
            lambda batch, length: at(of_batch(batch), length, new),
            past,
            [at(single, length - 1, 1) for length in long_lengths(past)],
            lambda batch, length: at(of_batch(batch), 0, length),
        )

    def _longest(self, one_position: Shapes) -> list[int]:
        """Contexts to try, the longest first: what memory allows, and where each table ends."""
        grows = self.stepping.state.grows
        position = sum(math.prod(one_position[name]) for name in grows) * np.float32().nbytes
        most = max(ACTIVATION_BUDGET // (_COPIES * position), *LONG)
        own = {min(most, POSITION_LIMITS[-1] + max(LONG)), *POSITION_LIMITS, *LONG}
        return sorted((n for n in own | self._table_ends if min(LONG) <= n <= most), reverse=True)

    @cached_property
    def _table_ends(self) -> set[int]:
        flow = Dataflow(flattened(self._model), ())
        tables = (flow.table_dims(name) for node in flow.nodes for name in table.tables_of(node))
        return {next((n for n in own if n > 1), 1) for own in tables} - {self.stepping.vocabulary}

    def feeds(self, shapes: Shapes, number: int, *, tame: bool = False, scale: float = 1) -> Feeds:
        return self._with_states(self._made, shapes, number, tame, scale)

    def _with_states(
        self, made: Feeds, shapes: Shapes, number: int, tame: bool = False, scale: float = 1
    ) -> Feeds:
        stepping, ranges = self.stepping, self._settings.ranges
        drawn = super().feeds(shapes, number, tame=tame, scale=scale)
        made = {name: _repeated(value, shapes[name]) for name, value in made.items()}
        found = stepping.placed(drawn | made, stepping.length(shapes, Span.PAST))
        return found | {name: drawn[name] for name in ranges}

    def _drawn(self, session: Running, shapes: Shapes, number: int, *, tame: bool) -> Feeds:
        stepping, feeds = self.stepping, self._with_states(Feeds(), shapes, number, tame)
        past = min(stepping.length(shapes, Span.PAST), _MOST_MADE)
        if stepping.state.grows and not past:
            return self._emptied(feeds)
        wanted = stepping.resized(shapes, past, 1)
        for piece in dict.fromkeys((past, 1)) if past else (0,):
            try:
                made = self._earlier_steps(
                    session, wanted if past else shapes, feeds, number, piece, tame
                )
            except (Crash, OutOfMemory):
                raise
            except RunError:
                continue
            fits = all(made[name].shape == wanted[name] for name in made)
            if fits and not tensors.has_nan(list(made.values())):
                # A merged decoder's state holds keys of its context, so the two stay together.
                tied = stepping.context if stepping.state.switches else ()
                self._made = made | {name: feeds[name] for name in tied}
                return self.feeds(shapes, number, tame=tame)
        return feeds

    def _earlier_steps(
        self, session: Running, shapes: Shapes, feeds: Feeds, number: int, piece: int, tame: bool
    ) -> Feeds:
        """The state behind `feeds`: from none in pieces of so many positions, if it grows."""
        stepping, made = self.stepping, Feeds()
        starts = range(0, stepping.length(shapes, Span.PAST), piece) if piece else range(_WARM_UP)
        for start in starts:
            own = stepping.resized(shapes, start, piece) if piece else shapes
            drawn = self._with_states(Feeds(), own, SAMPLES * (start + 1) + number, tame)
            made = made or {name: drawn[name] for name in stepping.carried}
            step = feeds | {name: drawn[name] for name in {*stepping.spans, *stepping.fresh}}
            for name in stepping.masks:
                step[name] = _repeated(feeds[name], own[name])
            outputs = session.run(stepping.placed(step | made, start))
            made = handed_on(made, outputs, stepping.state.links)
        return made


def _repeated(array: Array, shape: tuple[int, ...]) -> Array:
    """Cut, or with each element in a run of its own, so that a window misses some altogether."""
    for axis, (own, size) in enumerate(zip(array.shape, shape)):
        if size != own:
            array = array.take(np.arange(size) * min(own, size) // max(size, 1), axis)
    return array
