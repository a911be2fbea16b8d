"""Guesses at sizes for dynamic dimensions, in the order in which to try them."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import onnx

from normfold.errors import InputError
from normfold.options import Settings
from normfold.verify import data

Shapes: TypeAlias = dict[str, tuple[int, ...]]

# A base size, and the step between different dimensions. Strided models want round numbers.
_SEQUENCES = ((8, 4), (16, 0), (64, 32), (128, 0), (512, 0), (4000, 0), (16000, 0))
_IMAGES = ((64, 32), (32, 0), (48, 0), (128, 0), (224, 0), (256, 0), (512, 0), (16, 0), (8, 0))
_VOLUMES = ((8, 8), (16, 0), (32, 0), (64, 0))
_LONG = (160, 70)
_MAX_SUMS = 24


class Family(NamedTuple):
    """Sizes for the usual samples; and for each edge case, sizes to try until one is accepted."""

    usual: list[Shapes]
    edges: list[list[Shapes]]


def tensor_type(kind: onnx.TypeProto) -> onnx.TypeProto:
    """The type inside any sequence or optional."""
    while (outer := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, outer).elem_type
    return kind


class Sizer:
    def __init__(
        self, model: onnx.ModelProto, settings: Settings, implied: dict[str, dict[int, int]]
    ):
        self._fixed = dict(settings.sizes)
        self._declared: dict[str, list[int | str]] = {}
        for info in data.required_inputs(model):
            shape = data.declared_shape(tensor_type(info.type))
            given = settings.shapes.get(info.name)
            if given is not None and shape is not None and not data.fits(given, shape):
                raise InputError(
                    f"'{info.name}' cannot have the shape {list(given)}; it is {shape}"
                )
            known = implied.get(info.name, {})
            if shape is None:
                shape = [""] * (len(given) if given is not None else max(known, default=1) + 1)
            # Unnamed dimensions agree across inputs by position.
            named = [
                f"axis {axis}" if dim in ("", "?", "None", "-1") else dim
                for axis, dim in enumerate(shape)
            ]
            self._declared[info.name] = named if given is None else list(given)
            for axis, dim in enumerate(named):
                if isinstance(dim, str) and given is not None:
                    self._fixed.setdefault(dim, given[axis])
                elif isinstance(dim, str) and known.get(axis) and dim not in self._fixed:
                    self._declared[info.name][axis] = known[axis]
        self._require_known(model, settings)
        dims = [(axis, d) for shape in self._declared.values() for axis, d in enumerate(shape)]
        self._free = list(
            dict.fromkeys(d for _, d in dims if isinstance(d, str) and d not in self._fixed)
        )
        self._batches = {d for axis, d in dims if axis == 0} - {d for axis, d in dims if axis}

    def _require_known(self, model: onnx.ModelProto, settings: Settings) -> None:
        infos = data.required_inputs(model)
        shapes = (data.declared_shape(tensor_type(info.type)) or () for info in infos)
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
        inner = [dim for dim in self._free if dim not in self._batches]
        # The mask of a model with a cache is as long as the past and the present together.
        addends = [*inner, *self._fixed]
        sums = [
            {c: pair} for c in inner for pair in itertools.combinations(addends, 2) if c not in pair
        ]
        sums.sort(key=lambda rule: not re.search(r"\+", next(iter(rule))))
        plans: list[tuple[int, int, dict[str, tuple[str, str]]]] = [(*ladder[0], {})]
        plans += [(*ladder[0], rule) for rule in sums[:_MAX_SUMS]]
        plans += [(base, step, {}) for base, step in (*ladder[1:], (3, 0), (1, 0))]
        seen = []
        for batches, (base, step, rule) in itertools.product(((2, 3, 2, 2), (1,) * 4), plans):
            bases = (base, base, base + base // 2, base + 1)
            usual = [self._shapes(batch, size, step, rule) for batch, size in zip(batches, bases)]
            small = [self._shapes(1, size, 0, rule) for size in (1, base)]
            long = [self._shapes(1, size, 0, rule) for size in _LONG if size > 2 * base]
            if usual[0] not in seen:
                seen.append(usual[0])
                edges = (small, long) if ladder is _SEQUENCES else (small[1:],)
                yield Family(usual, [[s for s in edge if s not in usual] for edge in edges])

    def _shapes(self, batch: int, base: int, step: int, sums: dict[str, tuple[str, str]]) -> Shapes:
        inner = (dim for dim in self._free if dim not in self._batches)
        sizes = dict.fromkeys(self._free, batch)
        sizes |= {dim: base + step * (index % 3) for index, dim in enumerate(inner)} | self._fixed
        sizes |= {total: sizes[a] + sizes[b] for total, (a, b) in sums.items()}
        return {
            name: tuple(dim if isinstance(dim, int) else sizes[dim] for dim in shape)
            for name, shape in self._declared.items()
        }
