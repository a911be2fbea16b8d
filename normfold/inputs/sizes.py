"""Guesses at sizes for dynamic dimensions, in the order in which to try them."""

import itertools
import re
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import onnx
import onnx_ir as ir

from normfold.errors import InputError
from normfold.graph import nodes
from normfold.graph.facts import dims
from normfold.graph.facts.dims import Dim
from normfold.graph.facts.facts import Facts
from normfold.inputs.declared import declared_shape, fits, required_inputs
from normfold.options import Settings

Shapes: TypeAlias = dict[str, tuple[int, ...]]
_Sums: TypeAlias = dict[str, tuple[str, str]]  # Dimensions that are the sum of two others.

# A base size, and the step between different dimensions. Strided models want round numbers.
_SEQUENCES = ((8, 4), (16, 0), (64, 32), (128, 0), (512, 0), (4000, 0), (16000, 0))
# Small ones first, as they run fast; the last two are for want of memory.
_IMAGES = ((64, 32), (32, 0), (48, 0), (128, 0), (224, 0), (256, 0), (512, 0), (16, 0), (8, 0))
_VOLUMES = ((8, 8), (16, 0), (32, 0), (64, 0))  # Three dimensions grow fast, so these stay small.
LONG = (160, 70)  # Tokens: past 128, where many windows end; else as long as 77 positions allow.
POSITION_LIMITS = (256, 512, 1024, 2048, 4096)  # The usual ends of position tables and windows.
_STRIDES = (1, 2, 4, 8, 16, 32, 64)  # What sizes may have to be multiples of: up to six halvings.
_MAX_GUESSES = 24  # At which dimension is a sum, or is independent of the others; each costs a run.


class Family(NamedTuple):
    """For each usual sample and each extreme case, sizes to try until one runs."""

    usual: list[list[Shapes]]
    extremes: list[list[Shapes]]
    sized: Callable[[int, int], Shapes] | None = None  # For any batch and length.
    length: int = 1  # That of the first.
    longer: Sequence[Shapes] = ()  # For sequences: at and just past each usual position limit.
    at_once: Callable[[int, int], Shapes] | None = None  # If `sized` gives a past: with none.

    @property
    def first(self) -> Shapes:
        return self.usual[0][0]


class Implied(NamedTuple):
    """Sizes that the graph asks of its inputs, by input and axis; 0 if any will do."""

    by_weights: dict[str, dict[int, int]]
    by_any_constant: dict[str, dict[int, int]]  # These may be wrong, as a size of 1 broadcasts too.

    @classmethod
    def of(cls, facts: Facts) -> "Implied":
        def sizes(known: dict[Dim, int]) -> dict[str, dict[int, int]]:
            return {
                value.name or "": _axes(value, known, facts) for value in facts.model.graph.inputs
            }

        return cls(sizes(facts.required), sizes(facts.implied))


def _axes(value: ir.Value, known: dict[Dim, int], facts: Facts) -> dict[int, int]:
    if (shape := facts.shape(value)) is not None:
        return {axis: known.get(dim, 0) for axis, dim in enumerate(shape)}
    # These ops take any rank, so the facts cannot say which axis their weight fixes.
    for node in nodes.readers(value):
        axis = {"MatMul": -2, "LayerNormalization": -1, "RMSNormalization": -1}.get(nodes.op(node))
        weight = dims.static(facts.shape(nodes.operand(node, 1))) if axis else None
        if axis and weight and len(weight) >= -axis and node.inputs[0] is value:
            return {1: weight[axis]}
    return {}


def tensor_type(kind: onnx.TypeProto) -> onnx.TypeProto:
    """The type inside any sequence or optional."""
    while (outer := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, outer).elem_type
    return kind


def long_lengths(base: int) -> list[int]:
    """Longer by `base` than a limit, a length still suits a model that takes its multiples."""
    return [limit + more for limit in POSITION_LIMITS if limit > 2 * base for more in (0, base)]


class Sizer:
    """Works out which dimensions are free, after --shape and what the graph implies."""

    def __init__(
        self,
        model: onnx.ModelProto,
        settings: Settings,
        implied: dict[str, dict[int, int]],
        state: Container[str] = (),
    ):
        self._fixed = dict(settings.sizes)
        self._declared: dict[str, list[int | str]] = {}
        self._unnamed_rows: set[str] = set()  # The inputs whose first axis has no name.
        for info in required_inputs(model):
            shape = declared_shape(tensor_type(info.type))
            given = settings.shapes.get(info.name)
            if given is not None and shape is not None and not fits(given, shape):
                raise InputError(
                    f"'{info.name}' cannot have the shape {list(given)}; it is {shape}"
                )
            known = implied.get(info.name, {})
            if shape is None:
                shape = [""] * (len(given) if given is not None else max(known, default=1) + 1)
            # Unnamed dimensions agree across inputs by position, except in `_rows_apart`.
            named = [
                f"axis {axis}" if dim in ("", "?", "None", "-1") else dim
                for axis, dim in enumerate(shape)
            ]
            if named[:1] != list(shape[:1]):
                self._unnamed_rows.add(info.name)
            self._declared[info.name] = named if given is None else list(given)
            for axis, dim in enumerate(named):
                if isinstance(dim, str) and given is not None:
                    if settings.sizes.get(dim, given[axis]) != given[axis]:
                        raise InputError(
                            f"--shape gives '{dim}' both {settings.sizes[dim]} and, in "
                            f"'{info.name}', {given[axis]}; drop one of them"
                        )
                    self._fixed.setdefault(dim, given[axis])
                elif isinstance(dim, str) and known.get(axis) and dim not in self._fixed:
                    self._declared[info.name][axis] = known[axis]
        self._require_known(model, settings)
        placed = [(axis, d) for shape in self._declared.values() for axis, d in enumerate(shape)]
        self._free = list(
            dict.fromkeys(d for _, d in placed if isinstance(d, str) and d not in self._fixed)
        )
        # A recurrent layer's state has its batch second.
        later = {
            d for name, shape in self._declared.items() if name not in state for d in shape[1:]
        }
        self._batches = {d for axis, d in placed if axis == 0} - later
        self._inner = [dim for dim in self._free if dim not in self._batches]

    def _require_known(self, model: onnx.ModelProto, settings: Settings) -> None:
        infos = required_inputs(model)
        shapes = (declared_shape(tensor_type(info.type)) or () for info in infos)
        names = {dim for shape in shapes for dim in shape if isinstance(dim, str) and dim}
        for what, wanted, known in (
            ("input", settings.shapes, set(self._declared)),
            ("dimension", settings.sizes, names),
        ):
            if unknown := [name for name in wanted if name not in known]:
                choices = ", ".join(f"'{name}'" for name in sorted(known)) or "none"
                raise InputError(f"the model has no {what} '{unknown[0]}'; it has {choices}")

    def guesses(self) -> Iterator[Family]:
        """Families of sizes. If the model takes a family's first, it probably takes the others."""
        spatial = max(
            (sum(isinstance(d, str) for d in s[2:]) for s in self._declared.values()), default=0
        )
        is_image = (
            any(len(shape) == 4 for shape in self._declared.values()) and len(self._declared) < 4
        )
        ladder = _VOLUMES if spatial > 2 else _IMAGES if is_image else _SEQUENCES
        inner = self._inner
        has_length = ladder is _SEQUENCES and bool(inner)
        # The mask of a model with a cache is as long as the past and the present together.
        addends = [*inner, *self._fixed]
        sums = [
            {c: pair} for c in inner for pair in itertools.combinations(addends, 2) if c not in pair
        ]
        sums.sort(key=lambda rule: not re.search(r"\+", next(iter(rule))))
        plans: list[tuple[int, int, _Sums]] = [(*ladder[0], {})]
        plans += [(*ladder[0], rule) for rule in sums[:_MAX_GUESSES]]
        plans += [(base, step, {}) for base, step in (*ladder[1:], (3, 0), (1, 0))]
        seen = []
        for batches, (base, step, rule) in itertools.product(((2, 3, 2, 2), (1,) * 4), plans):
            bases = (base, base, base + base // 2, base + 1)
            usual = [self._shapes(batch, size, step, rule) for batch, size in zip(batches, bases)]
            first, more_rows, larger, odd = usual
            small = [self._shapes(1, size, 0, rule) for size in (1, base)]
            long = [self._shapes(1, size, 0, rule) for size in LONG if size > 2 * base]
            if first not in seen:
                seen.append(first)
                # A size of 1 broadcasts, so a model would accept it beside any other.
                rows_apart = self._rows_apart(larger, batches[2]) if batches[2] > 1 else []
                sides_apart = self._sides_apart(batches[3], base, step, rule)
                choices = [
                    [first],
                    [more_rows],
                    [*rows_apart, larger],
                    [*sides_apart[:1], odd, *sides_apart[1:]],
                ]
                extremes = (small, long) if has_length else (small[1:],)
                unusual = [[s for s in case if s not in usual] for case in extremes]
                sized = partial(self._shapes, step=0, sums=rule)
                longer = [sized(1, n) for n in long_lengths(base)]
                yield Family(choices, unusual, sized, base, longer if has_length else ())

    def _rows_apart(self, shapes: Shapes, batch: int) -> list[Shapes]:
        """With a size of its own for every first axis; then for one at a time, as some may be tied.

        Axes of one name stay equal.
        """
        axes: dict[object, list[str]] = {}
        for name, shape in self._declared.items():
            if shape and shape[0] in self._batches and shape[0] in self._free:
                owner = name if name in self._unnamed_rows else None
                axes.setdefault((shape[0], owner), []).append(name)
        groups = list(axes.values())
        if len(groups) < 2:
            return []
        rows = [{name: batch + index for index, names in enumerate(groups) for name in names}]
        if len(groups) > 2:
            rows += [dict.fromkeys(names, batch + 1) for names in groups[:_MAX_GUESSES]]
        return [
            shapes | {name: (size, *shapes[name][1:]) for name, size in sizes.items()}
            for sizes in rows
        ]

    def _sides_apart(self, batch: int, base: int, step: int, sums: _Sums) -> list[Shapes]:
        """With the height one stride longer and the width two, for ever larger strides.

        No window divides both `step` and `step + 1`, so one sample leaves different remainders.
        """
        places: dict[str, int] = {}
        for shape in self._declared.values():
            sides = [dim for dim in self._inner if dim in shape]
            places = {dim: place for place, dim in enumerate(sides, start=1)} | places
        if len(set(places.values())) < 2:
            return []
        return [
            self._shapes(batch, base, step, sums, {d: stride * n for d, n in places.items()})
            for stride in _STRIDES
            if stride < base
        ]

    def _shapes(
        self, batch: int, base: int, step: int, sums: _Sums, added: dict[str, int] | None = None
    ) -> Shapes:
        sizes = dict.fromkeys(self._free, batch) | self._fixed
        for index, dim in enumerate(self._inner):
            sizes[dim] = base + step * (index % 3) + (added[dim] if added else 0)
        sizes |= {total: sizes[a] + sizes[b] for total, (a, b) in sums.items()}
        return {
            name: tuple(dim if isinstance(dim, int) else sizes[dim] for dim in shape)
            for name, shape in self._declared.items()
        }
