"""Find inputs that a model accepts and that exercise it: the user's, or ones made up here."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from normfold.errors import Crash, InputError, OutOfMemory, RunError
from normfold.graph.dataflow import Dataflow, flattened
from normfold.inputs import files, roles, state
from normfold.inputs.declared import required_inputs
from normfold.inputs.roles import Role, Use
from normfold.inputs.sizes import Family, Implied, Shapes, Sizer, tensor_type
from normfold.io import tensors
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import Array
from normfold.options import Feeds, Settings
from normfold.runners.runner import Runner, Running
from normfold.runners.runtime import Placement

SAMPLES = 4  # With fewer, the jitter of a model was too often underestimated.
MAX_GENERATED_ELEMENTS = 1 << 27  # Half a gigabyte in float32.
# Bytes for one run on made-up sizes. The layer checks hold a few times as much.
ACTIVATION_BUDGET = 192 << 20
_SIGNED_SAMPLE = 2  # The one in which even a lone number is negative, if the model takes that.
_WORDS = np.array(["norm", "fold", "mean", "Scale", "shift", "the", "of", "a"], object)


@dataclass
class Sample:
    """One input, and the reference's outputs for it."""

    feeds: Feeds
    outputs: Feeds


def require_usable(model: StoredModel, settings: Settings) -> Settings:
    """Find fault with --inputs and --shape before the work starts. Reads the inputs, once."""
    Sizer(model.proto, settings, {})
    _require_ranges(model.proto, settings)
    state.require_known(model.proto, settings.state)
    if settings.inputs is None:
        return settings
    notes = list(settings.notes)
    given = list(files.batches(settings.inputs, model.proto, notes=notes))
    return replace(settings, inputs=given, notes=tuple(dict.fromkeys(notes)))


def _require_ranges(model: onnx.ModelProto, settings: Settings) -> None:
    types = {i.name: tensor_type(i.type).tensor_type.elem_type for i in required_inputs(model)}
    for name, (low, high) in settings.ranges.items():
        if name not in types:
            choices = ", ".join(f"'{known}'" for known in types) or "none"
            raise InputError(f"the model has no input '{name}'; it has {choices}")
        dtype = ir.DataType(types[name] or ir.DataType.STRING)
        if dtype == ir.DataType.BOOL:
            least, most = 0.0, 1.0
        elif dtype.is_integer() or dtype.is_floating_point():
            least, most = float(dtype.min), float(dtype.max)
        else:
            raise InputError(f"the input '{name}' holds no numbers, so it takes no --range")
        is_empty = not dtype.is_floating_point() and math.ceil(low) > high
        if low < least or high > most or is_empty:
            raise InputError(
                f"the input '{name}' is {dtype.name.lower()}, which does not hold the range "
                f"{low:g},{high:g}; change --range"
            )


class Generator:
    """Makes up inputs for one model."""

    def __init__(self, model: StoredModel, settings: Settings, implied: Implied) -> None:
        self._inputs = required_inputs(model.proto)
        flow = Dataflow(flattened(model), (info.name for info in self._inputs))
        self._uses = {info.name: roles.use_of(info.name, flow) for info in self._inputs}
        self._implied = implied
        self._model, self._settings = model, settings
        self._accepted, self._carried = Family([], []), set[str]()
        self.placement = Placement()
        # onnxruntime may copy or widen the weights within the same memory.
        self.budget = ACTIVATION_BUDGET + model.size()

    def samples(self, runner: Runner, count: int = SAMPLES) -> list[Sample]:
        """Try sizes until the model runs within the budget, then values until it gives numbers."""
        errors: list[RunError] = []
        too_large: list[Shapes] = []
        guesses = list(self._guesses())
        has_choice = any(
            choices != [guesses[0].first] for family in guesses for choices in family.usual
        )
        with runner.open(budget=self.budget if has_choice else 0) as session:
            for family in guesses:
                first = family.first
                if too_large and _elements(first) >= min(map(_elements, too_large)):
                    too_large.append(first)
                elif found := self._try(session, family, count, errors):
                    return found
                elif isinstance(errors[-1], OutOfMemory):
                    too_large.append(first)
        if too_large and has_choice:  # Even the smallest sizes that run need more than the budget.
            errors.clear()
            with runner.open() as session:
                for shapes in sorted(too_large, key=_elements):
                    if found := self._try(session, Family([[shapes]] * SAMPLES, []), count, errors):
                        return found
                    if isinstance(errors[-1], OutOfMemory):
                        break
        if isinstance(errors[-1], OutOfMemory):
            raise errors[-1]
        raise RunError(f"it accepts none of the inputs that normfold made up ({errors[0]})")

    def _try(
        self, session: Running, family: Family, count: int, errors: list[RunError]
    ) -> list[Sample]:
        """Samples of the family's sizes; none, if the model refuses the first."""
        found: list[Sample] = []
        for number, choices in enumerate(family.usual[:count]):
            sample = self._first_accepted(session, choices, number, errors)
            if sample is None and not found:
                return []
            found.append(sample or self._sample(session, family.first, number))
        self._accepted, self.placement = family, session.placement()
        return found

    def _first_accepted(
        self, session: Running, choices: list[Shapes], number: int, errors: list[RunError]
    ) -> Sample | None:
        """NaN counts as a refusal while there are other sizes to try."""
        for shapes in choices:
            try:
                sample = self._sample(session, shapes, number)
            except Crash:
                raise
            except RunError as error:
                errors.append(error)
                continue
            if shapes is choices[-1] or not tensors.has_nan(list(sample.outputs.values())):
                return sample
        return None

    def extremes(self) -> list[list[Feeds]]:
        """After `samples`: for each extreme case, inputs that the model may or may not accept."""
        found = [
            [self.feeds(shapes, 1) for shapes in choices if _is_within_limit(shapes)]
            for choices in self._accepted.extremes
        ]
        absent = {info.name: None for info in self._inputs if info.type.HasField("optional_type")}
        if absent:
            found.append([self.feeds(self._accepted.first, 1) | absent])
        return list(filter(None, found))

    def scaled(self, scale: float) -> list[Feeds]:
        """After `samples`: inputs to try whose signals are scaled. None, if there is no signal."""
        shapes, found = self._accepted.first, []
        for tame in (False, True):
            plain, scaled = (self.feeds(shapes, 1, tame=tame, scale=s) for s in (1, scale))
            before, after = (tensors.arrays_in(list(f.values())) for f in (plain, scaled))
            if not all(map(np.array_equal, before, after)):
                found.append(scaled)
        return found

    def ever_longer(self) -> Iterator[Feeds]:
        """After `samples`: sequences that the model may or may not accept."""
        return (self.feeds(shapes, 1) for shapes in self._accepted.longer)

    @property
    def length(self) -> int:
        """After `samples`: a size for the free dimensions that the model takes."""
        return self._accepted.length

    @property
    def has_past(self) -> bool:
        """After `samples`: whether a length is that of a cache, unless it comes `at_once`."""
        return self._accepted.at_once is not None

    def sized(self, batch: int, length: int, at_once: bool = False, holes: bool = False) -> Feeds:
        """After `samples`: inputs with these sizes for the free dimensions."""
        sized = self._accepted.at_once if at_once else self._accepted.sized
        shapes = sized(batch, length) if sized else self._accepted.first
        if not _is_within_limit(shapes):
            raise OutOfMemory
        return self.feeds(shapes, 3 if holes else 1)

    def _guesses(self) -> Iterator[Family]:
        """First with the sizes that constants anywhere in the graph imply, which may be wrong."""
        hinted, required = self._implied.by_any_constant, self._implied.by_weights
        for implied in (hinted, required) if hinted != required else (required,):
            yield from Sizer(self._model.proto, self._settings, implied, self._carried).guesses()

    def _sample(self, session: Running, shapes: Shapes, number: int) -> Sample:
        for tame in (False, True):
            feeds = self._drawn(session, shapes, number, tame=tame)
            try:
                outputs = session.run(feeds)
            except RunError:
                if tame or number < _SIGNED_SAMPLE:
                    raise
                continue
            if not tensors.has_nan(list(outputs.values())):
                break
        return Sample(feeds, outputs)

    def _drawn(self, session: Running, shapes: Shapes, number: int, *, tame: bool) -> Feeds:
        """The inputs of a usual sample, for which the model is at hand."""
        return self.feeds(shapes, number, tame=tame)

    def feeds(self, shapes: Shapes, number: int, *, tame: bool = False, scale: float = 1) -> Feeds:
        """If `tame`, numbers are positive, as roots want them, and masks pad only on the right."""
        if not _is_within_limit(shapes):
            raise RunError(f"its inputs have over {MAX_GENERATED_ELEMENTS} elements, the limit")
        rng = np.random.default_rng([self._settings.seed, number])
        maker = _Maker(rng, shapes, number, tame, self._settings.ranges, scale)
        return {
            info.name: maker.value(info.type, info.name, self._uses[info.name])
            for info in self._inputs
        }


def mask(shape: tuple[int, ...], layout: int) -> Array:
    """Ones. Layout 0 pads the last row on the right, 2 on the left, and 3 gives it holes."""
    ones = np.ones(shape)
    if shape[1:] and ones.size:
        length = shape[-1]
        hidden = {0: slice(length - length // 4, None), 2: slice(length // 4), 3: slice(1, -1, 3)}
        ones[-1, ..., hidden.get(layout, slice(0))] = 0
    return ones


def _elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _is_within_limit(shapes: Shapes) -> bool:
    return _elements(shapes) <= MAX_GENERATED_ELEMENTS


def _is_setting(shape: tuple[int, ...]) -> bool:
    """Whether floats of this shape are a speed, a temperature or the like."""
    return len(shape) < 2 and math.prod(shape) <= 4


def _is_signal(dtype: "np.dtype[Any]", shape: tuple[int, ...], use: Use) -> bool:
    is_exact = dtype.kind in "iub" or use.role in (Role.INDICES, Role.MASK)
    return not is_exact and not _is_setting(shape)


@dataclass
class _Maker:
    """Draws the values of sample `number`, each input by its role."""

    rng: np.random.Generator
    shapes: Shapes
    number: int
    tame: bool
    ranges: dict[str, tuple[float, float]]
    scale: float  # Of float signals. Masks, ids and lone numbers stay as they are.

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
        if name in self.ranges:
            numbers = self._within(*self.ranges[name], dtype, shape)
        else:
            numbers = self._numbers(dtype, shape, use)
        if self.scale != 1 and _is_signal(dtype, shape, use):
            numbers = self._scaled(numbers, self.ranges.get(name))
        return np.asarray(numbers).astype(dtype)

    def _scaled(self, numbers: Array, limits: tuple[float, float] | None) -> Array:
        """In a range, they shrink towards its faintest number. They fill it, so cannot grow."""
        if limits is None:
            return numbers * self.scale
        if self.scale > 1:
            return numbers
        faintest = float(np.clip(0, *limits))
        return faintest + (numbers - faintest) * self.scale

    def _within(
        self, low: float, high: float, dtype: "np.dtype[Any]", shape: tuple[int, ...]
    ) -> Any:
        if dtype.kind in "iub":
            return self.rng.integers(math.ceil(low), math.floor(high), shape, endpoint=True)
        return self.rng.uniform(low, high, shape)

    def _numbers(self, dtype: "np.dtype[Any]", shape: tuple[int, ...], use: Use) -> Any:
        if use.role is Role.INDICES and dtype.kind != "b":
            return self._indices(min(use.rows, 2 ** (8 * dtype.itemsize - 1) - 1), shape)
        if use.role is Role.MASK:
            return self._mask(shape)
        if dtype.kind not in "iub":
            if _is_setting(shape):
                sign = -1 if self.number == _SIGNED_SAMPLE and not self.tame else 1
                return sign * self.rng.uniform(0.6, 1.1, shape)
            noise = self.rng.standard_normal(shape, np.float32).astype(np.float64)
            return np.abs(noise) / 4 + 0.05 if self.tame else noise
        if dtype.kind == "b":
            return self._mask(shape) if shape[1:] else np.full(shape, self.number % 2 == 0)
        if use.role is Role.POSITIONS:
            return np.broadcast_to(np.arange(shape[-1]), shape) if shape else self.number + 1
        if dtype == np.int16 and self.number == _SIGNED_SAMPLE and not self.tame and shape[1:]:
            return self.rng.integers(-(2**15), 2**15, shape)  # Sound.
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
        return mask(shape, 0 if self.tame and self.number > 1 else self.number)

    def _lengths(self, shape: tuple[int, ...]) -> Array:
        others = [other for other in self.shapes.values() if other[1:]]
        rows = [other[1] for other in others if other[:1] == shape]
        rows += [other[0] for other in others if other[1:2] == shape]  # Time first.
        lengths = np.full(shape, rows[0] if rows else 2 + self.number % 2)
        if rows and lengths.size > 1 and not self.number % 2:
            lengths[-1] -= rows[0] // 4
        return lengths
