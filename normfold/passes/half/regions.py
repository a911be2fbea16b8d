"""Group the tensors that must share one factor, and choose a power of two for each group."""

import math
from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass, field

import onnx_ir as ir

from normfold.graph import nodes
from normfold.io.tensors import LARGEST_HALF, SMALLEST_HALF
from normfold.passes.half import constants
from normfold.passes.half.bounds import Bounds
from normfold.passes.half.flow import HEADROOM, Flow
from normfold.passes.half.ranges import Ranges
from normfold.passes.half.roles import SKIP_SUM, Kind, Powers, Role, roles_of

LEAST_HEADROOM = 2  # This much is taken even if weights then underflow.
_HEADROOM_MADE_UP = 256  # For a stream between norms, which real text drives far higher.
_SQUARES = 2.0**12  # What the largest square is brought to: 4 times its root still fits.
_FAINT_SQUARES = 2.0**-4  # From here down, most squares would be subnormal.
_FAINTEST_STREAM = 2.0**-8  # The least RMS that a norm's input is scaled down to.
_MOST = 14  # float16 holds two to this power, and its reciprocal.


@dataclass(eq=False)
class Region:
    """Tensors that share a factor. `weights` are the constants that take it, each to a power."""

    largest: ir.Value
    members: list[ir.Value]
    weights: list[tuple[ir.Value, int]] = field(default_factory=list)
    normalized: list[ir.Value] = field(default_factory=list)  # The members that a norm reads.
    square_power: float = 0  # Not 0 if it holds the squares inside a norm, or their root.
    is_statistic: bool = False  # Its factor follows from that of such squares.
    exponent: int = 0
    is_cramped: bool = False  # Underflow leaves it less headroom than any other region gets.
    peak: float = 0

    def squared(self, size: float) -> float:
        """A ReduceL2 holds the squares of its result."""
        return size * size if self.square_power == 1 else size


class Regions:
    """All regions of a model, each with the power of two that it needs."""

    def __init__(self, flow: Flow, ranges: Ranges, unscaled: Set[ir.Value]) -> None:
        """A region with one of the `unscaled` tensors keeps its true values."""
        self.flow, self.ranges, self.roles = flow, ranges, roles_of(flow, ranges)
        graphs = (flow.main, *flow.owners)
        inputs = [value for graph in graphs for value in graph.inputs]
        made = (value for node in flow.active for value in node.outputs)
        self.of = {v: Region(v, [v]) for v in (*inputs, *made) if flow.is_float(v) and v in ranges}
        self.pinned = {*inputs, *(value for graph in graphs for value in graph.outputs), *unscaled}
        for node, role in self.roles.items():
            self._group(node, role)
        for node, role in self.roles.items():
            self._connect(node, role)
        self._bounds = Bounds(flow, ranges)
        self.all = list(dict.fromkeys(self.of.values()))
        for region in self.all:
            self._choose(region)
        self._align_twins()
        for region in self.all:
            if not unscaled.isdisjoint(region.members):
                region.exponent, region.is_cramped = 0, False

    def _group(self, node: ir.Node, role: Role) -> None:
        made = [self.of[value] for value in node.outputs if value in self.of]
        read = [self.of[value] for value in data(node, role) if value in self.of]
        is_of_statistics = bool(read) and all(r.square_power or r.is_statistic for r in read)
        if role.kind is Kind.LINEAR and role.data[1:]:
            self._merge([read[-1], made[0]])
        elif role.kind is Kind.NORM and role.data[1:]:
            self._merge([*read, *(self.of[v] for v in node.outputs[SKIP_SUM:] if v in self.of)])
        elif role.kind is Kind.SQUARE:
            made[0].square_power = role.power
        elif role.kind is Kind.POWER and is_of_statistics:
            made[0].is_statistic = True
        elif role.kind is Kind.POWER and node.op_type == "Div":  # A constant over a tensor.
            role.kind, role.weights = Kind.LINEAR, {0: Powers(1, 1)}
        elif role.kind is Kind.POWER:
            role.kind, role.data = Kind.FIXED, ()
        elif role.kind is not Kind.FIXED and self.divisor(node) is not None:
            role.kind, role.data, role.weights = Kind.QUOTIENT, (0, 1), {}
        elif role.kind is Kind.PASSING or (is_of_statistics and node.op_type in ("Mul", "Div")):
            role.weights = role.weights if role.kind is Kind.PASSING else {}
            role.kind = Kind.PASSING
            self._merge([*read, *made])

    def divisor(self, node: ir.Node) -> int | None:
        """Which operand is a norm's deviation or its reciprocal, if the other is an activation."""
        if node.op_type not in ("Mul", "Div") or not self.of.keys() >= {*node.inputs}:
            return None
        regions = [self.of[value] for value in nodes.operands(node)]
        if node.op_type == "Div" and regions[0] is regions[1]:
            return 1
        for index in (1, 0) if node.op_type == "Mul" else (1,):
            if regions[index].is_statistic or regions[index].square_power == 1:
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

    def _connect(self, node: ir.Node, role: Role) -> None:
        read = data(node, role)
        self.pinned.update(value for value in nodes.data_operands(node) if value not in read)
        has_gain = role.kind is not Kind.NORM or bool(role.weights)
        if role.kind in (Kind.FIXED, Kind.QUOTIENT) or not has_gain:
            self.pinned.update(node.outputs)
        if role.kind in (Kind.NORM, Kind.SQUARE) and read[0] in self.of:
            self.of[read[0]].normalized.append(read[0])
        # A bias that underflows is too small to matter.
        is_factor = role.kind is not Kind.PASSING or node.op_type.startswith("Gather")
        index = min(role.weights, default=len(node.inputs))
        if is_factor and (weight := nodes.optional_operand(node, index)) is not None:
            for value, power in zip((node.outputs[0], *read[:1]), role.weights[index]):
                if power and value in self.of:
                    self.of[value].weights.append((weight, power))

    def _choose(self, region: Region) -> None:
        free = [v for v in region.members if v not in self.pinned or v in region.normalized]
        region.largest = max(free or region.members, key=lambda value: self.ranges[value].peak)
        region.peak = peak = self.ranges[region.largest].peak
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

    def _make_room(self, region: Region, free: list[ir.Value]) -> None:
        is_guess = region.normalized and not self.ranges.is_given
        headroom = _HEADROOM_MADE_UP if is_guess else HEADROOM
        reach = max(min(self.ranges[v].peak * headroom, self._bounds[v]) for v in free)
        if reach <= LARGEST_HALF:
            return
        needed = _fitting(region.peak * LEAST_HEADROOM)
        region.exponent = max(min(max(_fitting(reach), self._lowest(region)), needed), -_MOST)
        region.exponent -= region.exponent % 2 if region.square_power else 0  # Its root's is half.
        region.is_cramped = region.exponent > _fitting(min(reach, region.peak * HEADROOM))

    def _align_twins(self) -> None:
        """Regions with the same weights, as in two branches, take one factor: no copy is needed."""
        twins: dict[frozenset[tuple[ir.Value, int]], list[Region]] = defaultdict(list)
        for region in self.all:
            roots = self._roots(region)
            key = frozenset(item for item in roots if (self.flow.facts.rank(item[0]) or 0) > 1)
            if key and not region.square_power and not region.is_statistic:
                twins[key].append(region)
        for regions in twins.values():
            least = min(region.exponent for region in regions)
            for region in regions:
                region.exponent = least

    def _roots(self, region: Region) -> list[tuple[ir.Value, int]]:
        roots = ((constants.root(value, self.flow), power) for value, power in region.weights)
        return [(root, power) for root, power in roots if root is not None]

    def _has_root(self, region: Region) -> bool:
        readers = (node for value in region.members for node in nodes.readers(value))
        return any(self.roles[node].kind in (Kind.POWER, Kind.QUOTIENT) for node in readers)

    def _highest(self, region: Region) -> int:
        """The exponent up to which the weights that write a faint region still fit."""
        peaks = [self.ranges[root].peak for root, power in self._roots(region) if power > 0]
        if len(peaks) < len(region.weights):
            return 0
        return max(_MOST + _fitting(max(peaks, default=0) * 2.0**_MOST), 0)

    def _lowest(self, region: Region) -> int:
        """The exponent below which weights, or the input of a norm, would leave float16's range."""
        least = [_FAINTEST_STREAM / self.ranges[value].rms for value in region.normalized]
        for root, power in self._roots(region):
            size = self.ranges[root]
            least.append(SMALLEST_HALF / size.rms if power > 0 else 2 * size.peak / LARGEST_HALF)
        return min(math.ceil(math.log2(max([*least, 2.0**-_MOST]))), 0)


def data(node: ir.Node, role: Role) -> list[ir.Value]:
    return [nodes.operand(node, index) for index in role.data]


def _fitting(size: float) -> int:
    return min(math.floor(math.log2(LARGEST_HALF / size)), 0) if size else 0
