"""Positions that an attention mask hides. Nobody reads them, so they are judged apart."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from normfold.errors import RunError
from normfold.graph.dataflow import Dataflow
from normfold.inputs import roles
from normfold.io.tensors import Array
from normfold.options import Feeds
from normfold.runners.model import ModelRunner
from normfold.verify.measure import metrics

_UNMOVED = 5e-3  # What hidden tokens may change elsewhere: a rounding step or two of float16.


def mask_inputs(flow: Dataflow, feeds: Feeds) -> Iterator[str]:
    """Rows of zeros and ones on which some attention depends, and that index no table."""
    attentions = [
        node.output[0]
        for node in flow.nodes
        if node.op_type in ("Softmax", "If", "Loop") or "Attention" in node.op_type
    ]
    reaching = flow.behind(attentions, ())[1]
    for name, value in feeds.items():
        is_table = isinstance(value, np.ndarray) and value.ndim == 2 and value.dtype.kind in "fiub"
        is_binary = is_table and value.any() and np.isin(value, (0, 1)).all()
        if (
            is_binary
            and name in reaching
            and roles.use_of(name, flow).role is not roles.Role.INDICES
        ):
            yield name


@dataclass
class Padding:
    """`hidden` is [batch, tokens]. With a cache, a tensor has only the last of those tokens."""

    name: str
    hidden: Array
    lengths: set[int]

    @classmethod
    def suspected(cls, flow: Dataflow, feeds: Feeds) -> "Padding | None":
        for name in mask_inputs(flow, feeds):
            if (hidden := feeds[name] == 0).any():
                shapes = (np.shape(v) for v in feeds.values() if isinstance(v, np.ndarray))
                lengths = {s[1] for s in shapes if len(s) in (2, 3) and s[1] <= hidden.shape[1]}
                return cls(name, hidden, lengths)
        return None

    def is_real(self, runner: ModelRunner, feeds: Feeds) -> bool:
        """Whether other tokens there leave the rest as it is, which an inverted mask would not."""
        changed = {
            name: self._shuffled(value) if name != self.name else value
            for name, value in feeds.items()
        }
        with suppress(RunError):
            before, after = runner.run([feeds, changed])
            moved = (metrics.gap(before[n], self.blanked(before[n], after[n])) for n in before)
            shown = (self.visible(value) for value in before.values())
            varies = any(
                isinstance(v, np.ndarray) and v.size and (v != v.flat[0]).any() for v in shown
            )
            return varies and metrics.widest(*moved).error <= _UNMOVED
        return False

    def _shuffled(self, value: Any) -> Any:
        where = self.where(value)
        return value if where is None else np.where(where, np.roll(np.flip(value, 1), 1, 0), value)

    def where(self, value: Any) -> Array | None:
        """The hidden elements of a tensor; None if it has no axis of tokens."""
        if not isinstance(value, np.ndarray) or value.ndim < 2 or not value.size:
            return None
        repeats, rest = divmod(len(value), len(self.hidden))  # Heads may be folded into the batch.
        for axis in (1,) if value.ndim < 4 else (2, 1):
            if not rest and (length := value.shape[axis]) in self.lengths:
                rows = np.repeat(self.hidden[:, -length:], repeats, 0)
                others = tuple(a for a in range(1, value.ndim) if a != axis)
                return np.broadcast_to(np.expand_dims(rows, others), value.shape)
        return None

    def visible(self, value: Any) -> Any:
        """As rows of the last axis."""
        if (where := self.where(value)) is None:
            return value
        return value[~where][:, None] if value.ndim == 2 else value[~where[..., 0]]

    def blanked(self, expected: Any, actual: Any) -> Any:
        """With the expected values at hidden positions. NaN stays: it survives a product with 0."""
        where = self.where(expected)
        is_like = where is not None and (np.shape(actual), actual.dtype) == (
            where.shape,
            expected.dtype,
        )
        if where is None or not is_like or expected.dtype.kind not in "fiub":
            return actual
        return np.where(where & np.isfinite(actual), expected, actual)
