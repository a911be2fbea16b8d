"""Group the tensors that must share one factor, and choose a power of two for each group."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from normfold.graph.nodes import DATA_OPERANDS
from normfold.io.tensors import LARGEST_HALF, SMALLEST_HALF
from normfold.passes.half import bounds, constants
from normfold.passes.half.ranges import Ranges
from normfold.passes.half.roles import SKIP_SUM, Kind, Roles

# Times the largest value seen. Scaling costs nothing until numbers underflow, so this is generous.
_HEADROOM = 16
_HEADROOM_MADE_UP = 256  # For a stream between norms, which real text drives far higher.
_LEAST_HEADROOM = 2  # This much is taken even if weights then underflow.
_SQUARES = 2.0**12  # What the largest square is brought to: 4 times its root still fits.
_FAINT_SQUARES = 2.0**-4  # From here down, most squares would be subnormal.
_FAINTEST_STREAM = 2.0**-8  # The least RMS that a norm's input is scaled down to.
_MOST = 14  # float16 holds two to this power, and its reciprocal.


@dataclass(eq=False)
class Region:
    """`weights` has the constants that its factor goes into, each with the factor's power."""

    members: list[str] = field(default_factory=list)
    weights: list[tuple[str, int]] = field(default_factory=list)
    normalized: list[str] = field(default_factory=list)  # The members that a norm reads.
    square_power: float = 0  # Not 0 if it holds the squares inside a norm, or their root.
    is_statistic: bool = False  # Its factor follows from that of such squares.
    exponent: int = 0
    is_cramped: bool = False  # Underflow leaves it less headroom than any other region gets.
    peak: float = 0
    largest: str = ""

    def squared(self, size: float) -> float:
        """A ReduceL2 holds the squares of its result."""
        return size * size if self.square_power == 1 else size


class Regions:
    """All regions of a model, each with the power of two that it needs."""

    def __init__(self, roles: Roles, ranges: Ranges, ignored: set[str]) -> None:
        self._roles, self._ranges, self._flow = roles, ranges, roles.flow
        self.of: dict[str, Region] = {}
        self.pinned = set(self._flow.outputs) | self._flow.inputs | ignored
        self._group()
        self._connect()
        self.bounds = bounds.of(roles, ranges)
        self.all = list(dict.fromkeys(self.of.values()))
        for region in self.all:
            self._choose(region)
        self._align_twins()
        for region in self.all:
            if not ignored.isdisjoint(region.members):  # A Softmax needs its true scores.
                region.exponent = 0

    def _group(self) -> None:
        self.of = {
            name: Region([name]) for name in self._ranges.sizes if name in self._flow.dynamic
        }
        for node, role in zip(self._flow.nodes, self._roles.all):
            made = [name for name in node.output if name in self.of]
            read = [self.of[node.input[i]] for i in role.data if node.input[i] in self.of]
            is_of_statistics = bool(read) and all(r.square_power or r.is_statistic for r in read)
            if role.kind is Kind.LINEAR and role.data[1:]:
                self._merge([read[-1], self.of[made[0]]])
            elif role.kind is Kind.NORM and role.data[1:]:
                self._merge([*read, *(self.of[n] for n in node.output[SKIP_SUM:] if n in self.of)])
            elif role.kind is Kind.SQUARE:
                self.of[made[0]].square_power = role.power
            elif role.kind is Kind.POWER and is_of_statistics:
                self.of[made[0]].is_statistic = True
            elif role.kind is Kind.POWER and node.op_type == "Div":  # A constant over a tensor.
                role.kind, role.weights = Kind.LINEAR, {0: (1, 1)}
            elif role.kind is Kind.POWER:
                role.kind, role.data = Kind.FIXED, ()
            elif self.divisor(node.op_type, list(node.input)) is not None:
                role.kind, role.data, role.weights = Kind.QUOTIENT, (0, 1), {}
            elif role.kind is Kind.PASSING or (is_of_statistics and node.op_type in ("Mul", "Div")):
                role.weights = role.weights if role.kind is Kind.PASSING else {}
                role.kind = Kind.PASSING
                self._merge([*read, *(self.of[name] for name in made)])

    def divisor(self, op_type: str, inputs: list[str]) -> int | None:
        """Which operand is a norm's deviation or its reciprocal, if the other is an activation."""
        if op_type not in ("Mul", "Div") or not self.of.keys() >= {*inputs}:
            return None
        if op_type == "Div" and self.of[inputs[0]] is self.of[inputs[1]]:
            return 1
        for index in (1, 0) if op_type == "Mul" else (1,):
            region = self.of[inputs[index]]
            if region.is_statistic or region.square_power == 1:
                return index
        return None

    def _merge(self, regions: list[Region]) -> None:
        largest = max(regions, key=lambda region: len(region.members), default=None)
        for region in dict.fromkeys(regions):
            if largest is not None and region is not largest:
                largest.members += region.members
                largest.square_power = largest.square_power or region.square_power
                largest.is_statistic |= region.is_statistic
                self.of.update(dict.fromkeys(region.members, largest))

    def _connect(self) -> None:
        for node, role, reads in zip(self._flow.nodes, self._roles.all, self._flow.reads):
            data = [node.input[index] for index in role.data]
            seen = reads[: DATA_OPERANDS.get(node.op_type)]
            self.pinned.update(name for name in seen if name not in data)
            has_gain = role.kind is not Kind.NORM or bool(role.weights)
            if role.kind in (Kind.FIXED, Kind.QUOTIENT) or not has_gain:
                self.pinned.update(node.output)
            if role.kind in (Kind.NORM, Kind.SQUARE) and data[0] in self.of:
                self.of[data[0]].normalized.append(data[0])
            # A bias that underflows is too small to matter.
            is_factor = role.kind is not Kind.PASSING or node.op_type.startswith("Gather")
            if is_factor and role.weights and (index := min(role.weights)) < len(node.input):
                for name, power in zip((node.output[0], *data[:1]), role.weights[index]):
                    if power and name in self.of:
                        self.of[name].weights.append((node.input[index], power))

    def _choose(self, region: Region) -> None:
        sizes = self._ranges.sizes
        free = [
            name for name in region.members if name not in self.pinned or name in region.normalized
        ]
        region.largest = max(free or region.members, key=lambda name: sizes[name].peak)
        region.peak = peak = sizes[region.largest].peak
        if not free or not peak or region.is_statistic:
            return
        if region.square_power and self._has_root(region):
            squares = region.squared(peak)
            if not _FAINT_SQUARES < squares < 4 * _SQUARES:
                half = max(-_MOST, min(math.floor(math.log2(_SQUARES / squares) / 2), _MOST))
                region.exponent = int(half * region.square_power)
        elif peak < SMALLEST_HALF and region.normalized:
            region.exponent = self._highest(region)
        elif region.square_power != 1:
            self._make_room(region, free)

    def _make_room(self, region: Region, free: list[str]) -> None:
        sizes, peak = self._ranges.sizes, region.peak
        is_guess = region.normalized and not self._ranges.is_given
        headroom = _HEADROOM_MADE_UP if is_guess else _HEADROOM
        reach = max(
            min(sizes[name].peak * headroom, self.bounds.get(name, math.inf)) for name in free
        )
        needed = _fitting(peak * _LEAST_HEADROOM)
        region.exponent = max(min(max(_fitting(reach), self._lowest(region)), needed), -_MOST)
        region.exponent -= region.exponent % 2 if region.square_power else 0  # Its root's is half.
        region.is_cramped = region.exponent > _fitting(min(reach, peak * _HEADROOM))

    def _align_twins(self) -> None:
        """Regions with the same weights, as in two branches, take one factor: no copy is needed."""
        twins: dict[frozenset[tuple[str, int]], list[Region]] = defaultdict(list)
        for region in self.all:
            roots = ((constants.root(name, self._flow), power) for name, power in region.weights)
            key = frozenset((root[0], power) for root, power in roots if root and root[1].dims[1:])
            if key and not region.square_power and not region.is_statistic:
                twins[key].append(region)
        for regions in twins.values():
            least = min(region.exponent for region in regions)
            for region in regions:
                region.exponent = least

    def _has_root(self, region: Region) -> bool:
        readers = (i for name in region.members for i in self._flow.readers.get(name, ()))
        return any(self._roles.all[index].kind in (Kind.POWER, Kind.QUOTIENT) for index in readers)

    def _highest(self, region: Region) -> int:
        """The exponent up to which the weights that write a faint region still fit."""
        roots = [constants.root(name, self._flow) for name, power in region.weights if power > 0]
        peaks = [self._ranges.of_stored(*root).peak for root in roots if root is not None]
        if len(peaks) < len(region.weights):
            return 0
        return max(_MOST + _fitting(max(peaks, default=0) * 2.0**_MOST), 0)

    def _lowest(self, region: Region) -> int:
        """The exponent below which weights, or the input of a norm, would leave float16's range."""
        least = [_FAINTEST_STREAM / self._ranges.sizes[name].rms for name in region.normalized]
        for name, power in region.weights:
            if (found := constants.root(name, self._flow)) is not None:
                size = self._ranges.of_stored(*found)
                least.append(
                    SMALLEST_HALF / size.rms if power > 0 else 2 * size.peak / LARGEST_HALF
                )
        return min(math.ceil(math.log2(max([*least, 2.0**-_MOST]))), 0)


def _fitting(size: float) -> int:
    return min(math.floor(math.log2(LARGEST_HALF / size)), 0) if size else 0
