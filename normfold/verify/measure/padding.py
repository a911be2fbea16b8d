"""Positions that an attention mask hides. Nobody reads them, so they are judged apart."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from normfold.errors import RunError
from normfold.graph.dataflow import Dataflow
from normfold.inputs import roles
from normfold.io import protos
from normfold.io.tensors import Array
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.runners.model import ModelRunner
from normfold.verify import limits
from normfold.verify.measure import metrics


def mask_inputs(flow: Dataflow, feeds: Feeds) -> Iterator[str]:
    """Rows of zeros and ones on which some attention depends, and that index no table."""
    tables = {n: v for n, v in feeds.items() if isinstance(v, np.ndarray) and v.ndim == 2}
    numeric = (name for name, value in tables.items() if value.dtype.kind in "fiub" and value.any())
    if not (binary := [name for name in numeric if np.isin(tables[name], (0, 1)).all()]):
        return
    attentions = [
        node.output[0]
        for node in flow.nodes
        if node.op_type == "Softmax"
        or Trait.ATTENTION in table.of(node)
        or any(protos.subgraphs(node))
    ]
    reaching = flow.behind(attentions, ())[1]
    for name in binary:
        if name in reaching and roles.use_of(name, flow).role is not roles.Role.INDICES:
            yield name


class Padding:
    """Of one input. With a cache, a tensor has only the last of the mask's tokens."""

    def __init__(self, runner: ModelRunner, flow: Dataflow, feeds: Feeds) -> None:
        self._runner, self._flow, self._feeds = runner, flow, feeds

    @cached_property
    def name(self) -> str:
        """Of the input that looks like a mask and has zeros; empty if none does."""
        return next(
            (n for n in mask_inputs(self._flow, self._feeds) if not self._feeds[n].all()), ""
        )

    @cached_property
    def _is_real(self) -> bool:
        """Whether other tokens there leave the rest as it is, which an inverted mask would not."""
        changed = self._feeds | {
            n: self._shuffled(v) for n, v in self._feeds.items() if n != self.name
        }
        with suppress(RunError):
            before, after = self._runner.run([self._feeds, changed])
            pairs = [(value, after[name], self.suspected(value)) for name, value in before.items()]
            moved = metrics.widest(*(metrics.gap(a, blanked(a, b, at)) for a, b, at in pairs))
            shown = (a if at is None else a[~at] for a, _, at in pairs if isinstance(a, np.ndarray))
            varies = any(value.size and (value != value.flat[0]).any() for value in shown)
            return varies and moved.error <= limits.FLOAT16_ERROR
        return False

    def _shuffled(self, value: Any) -> Any:
        where = self.suspected(value)
        return value if where is None else np.where(where, np.roll(np.flip(value, 1), 1, 0), value)

    def suspected(self, value: Any) -> Array | None:
        """The elements that the mask seems to hide; None for a tensor with no axis of tokens."""
        if not self.name or not isinstance(value, np.ndarray) or value.ndim < 2 or not value.size:
            return None
        hidden = self._feeds[self.name] == 0
        shapes = (v.shape for v in self._feeds.values() if isinstance(v, np.ndarray))
        lengths = {s[1] for s in shapes if len(s) in (2, 3) and s[1] <= hidden.shape[1]}
        repeats, rest = divmod(len(value), len(hidden))  # Heads may be folded into the batch.
        for axis in (1,) if value.ndim < 4 else (2, 1):
            if not rest and (length := value.shape[axis]) in lengths:
                rows = np.repeat(hidden[:, -length:], repeats, 0)
                others = tuple(a for a in range(1, value.ndim) if a != axis)
                return np.broadcast_to(np.expand_dims(rows, others), value.shape)
        return None

    def where(self, value: Any) -> Array | None:
        """Likewise, once a run has shown that it does."""
        found = self.suspected(value)
        return found if found is not None and found.any() and self._is_real else None


def blanked(expected: Any, actual: Any, hidden: Array | None) -> Any:
    """With the expected values at hidden positions. NaN stays: it survives a product with 0."""
    if hidden is None or expected.dtype.kind not in "fiub":
        return actual
    is_like = (np.shape(actual), getattr(actual, "dtype", None)) == (hidden.shape, expected.dtype)
    return np.where(hidden & np.isfinite(actual), expected, actual) if is_like else actual
