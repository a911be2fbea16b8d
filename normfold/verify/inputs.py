"""Find inputs that a model accepts and that exercise it: the user's, or ones made up here."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import onnx

from normfold.graph.snapshot import Snapshot
from normfold.graph.tensors import Array
from normfold.graph.workspace import Workspace
from normfold.options import Feeds, Settings
from normfold.verify import compare, data, roles
from normfold.verify.flow import Flow
from normfold.verify.process import Crash, OutOfMemory, RunError
from normfold.verify.relay import Relay
from normfold.verify.roles import Role, Use
from normfold.verify.runtime import Session
from normfold.verify.sizes import Family, Shapes, Sizer, tensor_type

SAMPLES = 4
MAX_GENERATED_ELEMENTS = 1 << 27
# Bytes for one run on made-up sizes. The layer checks hold a few times as much.
ACTIVATION_BUDGET = 192 << 20
Opener: TypeAlias = Callable[[int], AbstractContextManager[Session | Relay]]
"""Opens a session of the model, with a budget of bytes or 0 for none."""
_WORDS = np.array(["norm", "fold", "mean", "Scale", "shift", "the", "of", "a"], object)


@dataclass
class Sample:
    feeds: Feeds
    outputs: Feeds


def require_usable(model: Snapshot, settings: Settings) -> Settings:
    """Find fault with --inputs and --shape before the work starts. Reads the inputs, once."""
    Sizer(model.proto, settings, {})
    if settings.inputs is None:
        return settings
    return replace(settings, inputs=list(data.batches(settings.inputs, model.proto)))


class Generator:
    def __init__(self, model: Snapshot, settings: Settings) -> None:
        self._inputs = data.required_inputs(model.proto)
        flow = Flow(model, (info.name for info in self._inputs))
        self._uses = {info.name: roles.use_of(info.name, flow) for info in self._inputs}
        self._implied = {info.name: roles.implied_sizes(info, flow) for info in self._inputs}
        self._model, self._settings = model, settings
        self._accepted = Family([], [])
        # onnxruntime may copy or widen the weights within the same memory.
        self.budget = ACTIVATION_BUDGET + model.size()

    def samples(self, opener: Opener, count: int = SAMPLES) -> list[Sample]:
        """Try sizes until the model runs within the budget, then values until it gives numbers."""
        errors: list[RunError] = []
        too_large: list[Shapes] = []
        guesses = list(self._guesses())
        has_choice = any(shapes != guesses[0].usual[0] for g in guesses for shapes in g.usual)
        with opener(self.budget if has_choice else 0) as session:
            for family in guesses:
                first = family.usual[0]
                if too_large and _elements(first) >= min(map(_elements, too_large)):
                    too_large.append(first)
                elif found := self._try(session, family, count, errors):
                    return found
                elif isinstance(errors[-1], OutOfMemory):
                    too_large.append(first)
        if too_large and has_choice:  # Even the smallest sizes that run need more than the budget.
            errors.clear()
            with opener(0) as session:
                for shapes in sorted(too_large, key=_elements):
                    if found := self._try(session, Family([shapes] * SAMPLES, []), count, errors):
                        return found
                    if isinstance(errors[-1], OutOfMemory):
                        break
        if isinstance(errors[-1], OutOfMemory):
            raise errors[-1]
        raise RunError(f"it accepts none of the inputs that normfold made up ({errors[0]})")

    def _try(
        self, session: Session | Relay, family: Family, count: int, errors: list[RunError]
    ) -> list[Sample]:
        """Samples of the family's sizes; none, if the model refuses the first."""
        found: list[Sample] = []
        for number, shapes in enumerate(family.usual[:count]):
            try:
                found.append(self._sample(session, shapes, number))
            except Crash:
                raise
            except RunError as error:
                errors.append(error)
                if not found:
                    return []
                found.append(self._sample(session, family.usual[0], number))
        self._accepted = family
        return found

    def edges(self) -> list[list[Feeds]]:
        """After `samples`: for each edge case, inputs that the model may or may not accept."""
        found = [
            [self.feeds(shapes, 1) for shapes in choices if _is_within_limit(shapes)]
            for choices in self._accepted.edges
        ]
        absent = {info.name: None for info in self._inputs if info.type.HasField("optional_type")}
        found += [[self.feeds(shapes, 1) | absent] for shapes in self._accepted.usual[:1] if absent]
        return list(filter(None, found))

    def _guesses(self) -> Iterator[Family]:
        """First with the sizes that constants anywhere in the graph imply, which may be wrong."""
        implied = {name: dict(sizes) for name, sizes in self._implied.items()}
        declared = (data.declared_shape(info.type) or () for info in self._inputs)
        if any(isinstance(dim, str) for shape in declared for dim in shape):
            facts = Workspace(self._model).facts
            for value in facts.model.graph.inputs:
                for axis, dim in enumerate(facts.shape(value) or ()):
                    if value.name in implied and dim in facts.implied:
                        implied[value.name].setdefault(axis, facts.implied[dim])
        if implied != self._implied:
            yield from Sizer(self._model.proto, self._settings, implied).guesses()
        yield from Sizer(self._model.proto, self._settings, self._implied).guesses()

    def _sample(self, session: Session | Relay, shapes: Shapes, number: int) -> Sample:
        for positive in (False, True):  # Roots and logarithms want positive numbers.
            feeds = self.feeds(shapes, number, positive=positive)
            outputs = session.run(feeds)
            if not compare.has_nan(list(outputs.values())):
                break
        return Sample(feeds, outputs)

    def feeds(self, shapes: Shapes, number: int, *, positive: bool = False) -> Feeds:
        if not _is_within_limit(shapes):
            raise RunError(f"its inputs have over {MAX_GENERATED_ELEMENTS} elements, the limit")
        maker = _Maker(
            np.random.default_rng([self._settings.seed, number]), shapes, number, positive
        )
        return {
            info.name: maker.value(info.type, info.name, self._uses[info.name])
            for info in self._inputs
        }


def _elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _is_within_limit(shapes: Shapes) -> bool:
    return _elements(shapes) <= MAX_GENERATED_ELEMENTS


@dataclass
class _Maker:
    rng: np.random.Generator
    shapes: Shapes
    number: int
    positive: bool

    def value(self, kind: onnx.TypeProto, name: str, use: Use) -> Any:
        if kind.HasField("sequence_type"):
            return [self.value(kind.sequence_type.elem_type, name, use) for _ in range(2)]
        if kind.HasField("optional_type"):
            return self.value(kind.optional_type.elem_type, name, use)
        element = tensor_type(kind).tensor_type.elem_type
        if element not in onnx.helper.get_all_tensor_dtypes():
            raise RunError(f"the input '{name}' is a map or has no type, and cannot be made up")
        dtype, shape = onnx.helper.tensor_dtype_to_np_dtype(element), self.shapes[name]
        if dtype.kind == "O":
            return _WORDS[self.rng.integers(len(_WORDS), size=math.prod(shape))].reshape(shape)
        return np.asarray(self._numbers(dtype, shape, use)).astype(dtype)

    def _numbers(self, dtype: "np.dtype[Any]", shape: tuple[int, ...], use: Use) -> Any:
        if use.role is Role.INDICES and dtype.kind != "b":
            return self._indices(min(use.rows, 2 ** (8 * dtype.itemsize - 1) - 1), shape)
        if use.role is Role.MASK:
            return self._mask(shape)
        if dtype.kind not in "iub":
            if len(shape) < 2 and math.prod(shape) <= 4:  # A speed, a temperature or the like.
                return self.rng.uniform(0.6, 1.1, shape)
            noise = self.rng.standard_normal(shape, np.float32).astype(np.float64)
            return np.abs(noise) / 4 + 0.05 if self.positive else noise
        if dtype.kind == "b":
            return self._mask(shape) if shape[1:] else np.full(shape, self.number % 2 == 0)
        if use.role is Role.POSITIONS:
            return np.broadcast_to(np.arange(shape[-1]), shape) if shape else self.number + 1
        if use.role is Role.SIGNAL or (dtype.itemsize == 1 and len(shape) > 2):
            return self.rng.integers(256 if dtype == np.uint8 else 100, size=shape)
        return self._mask(shape) if shape[1:] else self._lengths(shape)

    def _indices(self, rows: int, shape: tuple[int, ...]) -> Array:
        """The first ids, which stand for padding and the like, end the last row of one sample."""
        indices = self.rng.integers(rows, size=shape)
        if self.number == 2 and np.size(indices) > 8 and shape[-1] > 4:
            indices.flat[-3:] = np.array([2, 1, 0]) % rows
        return indices

    def _mask(self, shape: tuple[int, ...]) -> Array:
        """Ones, with padding at the end of the last row in every other sample."""
        mask = np.ones(shape)
        if shape[1:] and mask.size and not self.number % 2:
            mask[-1, ..., shape[-1] - shape[-1] // 4 :] = 0
        return mask

    def _lengths(self, shape: tuple[int, ...]) -> Array:
        others = [other for other in self.shapes.values() if other[1:]]
        rows = [other[1] for other in others if other[:1] == shape]
        rows += [other[0] for other in others if other[1:2] == shape]  # Time first.
        lengths = np.full(shape, rows[0] if rows else 2 + self.number % 2)
        if rows and lengths.size > 1 and not self.number % 2:
            lengths[-1] -= rows[0] // 4
        return lengths
