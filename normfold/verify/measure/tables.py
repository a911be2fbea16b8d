"""Lookup tables, of which any one input reads only a few rows."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx

from normfold.graph.dataflow import Dataflow
from normfold.io.tensors import Array
from normfold.ops import table as ops
from normfold.ops.record import Trait
from normfold.records import Worst
from normfold.verify import limits
from normfold.verify.measure import formats, metrics, noise
from normfold.verify.measure.formats import Format
from normfold.verify.measure.metrics import Gap
from normfold.verify.pair.side import Side
from normfold.verify.pair.sides import Sides

_PACKED = "GatherBlockQuantized"
_RESCALING = ("Cast", "Identity", "DequantizeLinear", "Mul", "Div")
_ROWS = "normfold/rows"
_AT_ONCE = 1 << 20  # Elements.


@dataclass
class Table:
    """`reader` gives rows by their numbers, unpacked and scaled as the model reads them."""

    name: str
    reader: Side
    dims: tuple[int, ...]
    alike: int  # The wide tables with as many rows, which a tool may have merged into one.

    def pieces(self, step: int) -> Iterator[Array]:
        """With one row for each set of the last axis."""
        with self.reader.runner.open() as running:
            for start in range(0, self.dims[0], step):
                wanted = np.arange(start, min(start + step, self.dims[0]), dtype=np.int64)[None]
                (values,) = running.run({_ROWS: wanted}).values()
                yield values.reshape(-1, values.shape[-1] if self.dims[1:] else 1).astype(float)


Lookup: TypeAlias = tuple[int, str]
"""A node, and a table that it reads."""


def lookups(flow: Dataflow, indices: Iterable[int]) -> tuple[Lookup, ...]:
    """One for each stored table from which these nodes pick rows at run time."""
    found: dict[str, int] = {}
    for index in indices:
        node = flow.nodes[index]
        for name in () if flow.dynamic.isdisjoint(node.output) else ops.tables_of(node):
            dims = flow.table_dims(name)
            if _is_wide(dims) or math.prod(dims) >= limits.MANY_NUMBERS:
                found.setdefault(name, index)
    return tuple((index, name) for name, index in found.items())


def _read_by(side: Side, found: Sequence[Lookup]) -> list[Table]:
    shapes = {name: side.table_dims(name) for _, name in found}
    counts = Counter(dims[0] for dims in shapes.values() if _is_wide(dims))
    return [Table(n, _reader(side, at, n), shapes[n], counts[shapes[n][0]]) for at, n in found]


def _is_wide(dims: tuple[int, ...]) -> bool:
    return len(dims) > 1 and dims[-1] >= limits.WIDE_ROW and all(dims)


def _reader(flow: Side, lookup: int, name: str) -> Side:
    chain, end = [lookup], flow.nodes[lookup].output[0]
    gives_rows = Trait.LOOKUP in ops.of(flow.nodes[lookup])
    while gives_rows and len(readers := flow.readers.get(end, [])) == 1:
        node = flow.nodes[readers[0]]
        others = (own for own in node.input if own and own != end)
        if node.op_type not in _RESCALING or any(flow.number(n) is None for n in others):
            break
        chain, end = [*chain, readers[0]], node.output[0]
    constants = {own for index in chain for own in flow.reads[index]} - flow.dynamic
    indices = [*flow.behind(constants, ())[0], *chain]
    piece = flow.piece(indices, {_ROWS: np.zeros((1, 1), np.int64)}, [end])
    node = piece.proto.graph.node[-len(chain)]
    if node.op_type == _PACKED:
        node.input[1] = _ROWS
    else:
        node.CopyFrom(onnx.helper.make_node("Gather", [name, _ROWS], node.output[:1]))
    return Side(flow.runner.of(piece), [_ROWS])


def changed_rows(
    sides: Sides, old_lookups: Sequence[Lookup], lookups: Sequence[Lookup], is_lossy: bool
) -> tuple[Gap, float] | None:
    """The gap and the limit of the first new table that is like an old one but for some rows.

    Raises `RunError` if the runtime does not read one of them row by row.
    """
    others = _read_by(sides.old, old_lookups)
    for table in _read_by(sides.new, lookups):
        if not any(sides.is_same_constant(table.name, other.name) for other in others):
            found = (_compared(other, table, is_lossy, sides.may_be_centred) for other in others)
            faults = list(filter(None, found))
            if faults and all(gap.error for gap, _ in faults):
                return faults[0]
    return None


def _compared(
    old: Table, new: Table, is_lossy: bool, may_be_centred: bool
) -> tuple[Gap, float] | None:
    """None if they are not alike. One in which no row is as it was has been changed on purpose."""
    is_alike = (old.dims[0], len(old.dims), old.alike) == (new.dims[0], len(new.dims), new.alike)
    if not is_alike or (found := _rows(old, new, may_be_centred)) is None:
        return None
    (peak, rms, most_apart, rms_apart), worst = found
    if is_lossy:
        used = formats.coarsest({Format.FLOAT16}.union(*old.reader.formats, *new.reader.formats))
        limit, kept = used.step, rms_apart * 10 ** (used.least_snr / 20) < rms
        # One scale for a whole table leaves its faint rows few levels.
        changed = ~kept & (rms_apart > limit * peak.max())
    else:
        limit = max(formats.limit(side.reader.model) for side in (old, new))
        changed = most_apart > limit * peak.max()
        kept = ~changed & (peak > 0)
    if not changed.any():
        return Gap(), limit
    if not (kept.any() if _is_wide(old.dims) else changed.mean() < 0.5):
        return None
    problem = f"its lookup table {list(old.dims)} differs in {changed.sum()} of its rows"
    return Gap(float(most_apart.max() / (peak.max() or 1)), worst, problem), limit


def _rows(old: Table, new: Table, may_be_centred: bool) -> tuple[Array, Worst] | None:
    """For each row, the reference's size and the difference, as peak and as RMS."""
    step = max(1, _AT_ONCE // math.prod(old.dims[1:]))
    figures, worst, widest, first = [], Worst([], 0, 0), 0.0, 0
    for a, b in zip(old.pieces(step), new.pieces(step), strict=True):
        if a.shape != b.shape:
            return None
        if may_be_centred and _is_wide(a.shape) and (mean := noise.lost_mean(a, b, 1)) is not None:
            a = a - mean  # The norms behind the table would have taken it away.
        apart, size = metrics.differences(a, b)
        figures.append([size.max(1), _rms(size), apart.max(1), _rms(apart)])
        row, column = np.unravel_index(apart.argmax(), apart.shape)
        if apart[row, column] > widest:
            place, widest = [first + int(row), int(column)][: len(old.dims)], apart[row, column]
            worst = Worst(place, float(a[row, column]), float(b[row, column]))
        first += len(a)
    return np.concatenate(figures, 1), worst


def _rms(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1]))
