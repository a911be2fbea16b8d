"""Lookup tables, of which any one input reads only a few rows."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from normfold.graph.dataflow import Dataflow
from normfold.io import tensors
from normfold.io.tensors import Array, Tensor
from normfold.records import Worst
from normfold.verify import metrics
from normfold.verify.metrics import Gap

_LOOKUPS = ("Gather", "GatherND", "GatherElements", "Slice")
_TYPES = tensors.FLOAT_TYPES | {ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.BOOL}
_MIN_WIDTH = 4  # Shorter rows can be equal by chance.


def read_by(flow: Dataflow, indices: Iterable[int]) -> Iterator[Tensor]:
    """The stored tables from which these nodes pick rows at run time."""
    for node in (flow.nodes[index] for index in indices):
        if node.op_type in _LOOKUPS and flow.dynamic.intersection(node.output):
            table = flow.stored(node.input[0])
            if table is not None and len(table.dims) > 1 and table.dims[-1] >= _MIN_WIDTH:
                yield flow.model.tensor(table)


def changed_rows(old: Tensor, new: Tensor) -> tuple[Gap, float]:
    """The gap and its limit. A table in which no row is as it was has been rescaled on purpose."""
    limit = max(metrics.PIECE_LIMITS.get(table.dtype, 0) for table in (old, new))
    is_plain = {old.dtype, new.dtype} <= _TYPES
    if not is_plain or tensors.dims(old) != tensors.dims(new) or not old.size:
        return Gap(), limit
    changed, is_any_kept, widest = 0, False, Gap()
    for (span, a), (_, b) in zip(tensors.pieces(old), tensors.pieces(new)):
        apart, size = _apart(a, b)
        is_kept = apart.max(-1) <= limit
        is_any_kept |= bool((is_kept & (size > 0)).any())
        changed += int((~is_kept).sum())
        index = np.unravel_index(apart.argmax(), apart.shape)
        if apart[index] > widest.error:
            place = [span.start + int(index[0]), *map(int, index[1:])]
            widest = Gap(float(apart[index]), Worst(place, float(a[index]), float(b[index])))
    widest.problem = f"its lookup table {list(tensors.dims(old))} differs in {changed} of its rows"
    return widest if is_any_kept and changed else Gap(), limit


def _apart(old: Array, new: Array) -> tuple[Array, Array]:
    """The differences as shares of the largest finite entry, and each row's largest entry."""
    a, b = old.astype(np.float64), new.astype(np.float64)
    size = np.abs(np.where(np.isfinite(a), a, 0)).max(-1)
    with np.errstate(all="ignore"):
        apart = np.nan_to_num(np.abs(a - b) / (size.max() or 1), nan=math.inf, posinf=math.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, apart), size
