"""Positions that an attention mask hides. Nobody reads them, so they are judged apart."""

from contextlib import suppress
from typing import Any

import numpy as np
import onnx

from normfold.errors import RunError
from normfold.graph.dataflow import Dataflow
from normfold.inputs import roles
from normfold.io import protos
from normfold.io.tensors import Array
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.runners.runner import Running
from normfold.verify import limits
from normfold.verify.measure import metrics
from normfold.verify.pair.side import Models


def mask_inputs(flow: Dataflow, feeds: Feeds) -> list[str]:
    """Rows of zeros and ones on which some attention depends, and that index no table."""
    tables = {n: v for n, v in feeds.items() if isinstance(v, np.ndarray) and v.ndim == 2}
    numeric = (name for name, value in tables.items() if value.dtype.kind in "fiub" and value.any())
    binary = (name for name in numeric if np.isin(tables[name], (0, 1)).all())
    heeded = (name for name in binary if any(map(_attends, map(flow.maker, flow.reached([name])))))
    return [name for name in heeded if roles.use_of(name, flow).role is not roles.Role.INDICES]


def _attends(node: onnx.NodeProto) -> bool:
    has_body = any(protos.subgraphs(node))
    return node.op_type == "Softmax" or Trait.ATTENTION in table.of(node) or has_body


class Padding:
    """Of one input. With a cache, a tensor has only the last of the mask's tokens."""

    def __init__(self, models: Models, feeds: Feeds, outputs: Feeds | None = None) -> None:
        """`outputs` are the reference's, if they are known."""
        self._side, self.feeds = models.old, feeds
        self._outputs = outputs if models.has_graph else None
        # One of the two may keep its attention out of sight, in a function.
        masks = mask_inputs(models.old, feeds) or mask_inputs(models.new, feeds)
        self.name = next((name for name in masks if not feeds[name].all()), "")
        self.peers: list[Padding] = []  # Those that are put to the test in one session.
        self._is_real: bool | None = None

    def suspected(self, value: Any) -> Array | None:
        """The elements that the mask seems to hide; None for a tensor with no axis of tokens."""
        if not self.name or not isinstance(value, np.ndarray) or value.ndim < 2 or not value.size:
            return None
        hidden = self.feeds[self.name] == 0
        shapes = (v.shape for v in self.feeds.values() if isinstance(v, np.ndarray))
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
        if (found := self.suspected(value)) is None or not found.any():
            return None
        if self._is_real is None:
            self._is_real = False
            with suppress(RunError), self._side.runner.open() as running:
                for peer in (self, *(p for p in self.peers if p.name and p._is_real is None)):
                    peer._is_real = peer._hides(running)
        return found if self._is_real else None

    def _hides(self, running: Running) -> bool:
        """Whether other tokens there leave the rest as it is, which an inverted mask would not."""
        before = self._outputs or running.run(self.feeds)
        changed = {n: self._shuffled(value) for n, value in self.feeds.items() if n != self.name}
        after = running.run(self.feeds | changed)
        pairs = [(value, after[name], self.suspected(value)) for name, value in before.items()]
        moved = metrics.widest(*(metrics.gap(a, blanked(a, b, at)) for a, b, at in pairs))
        shown = (a if at is None else a[~at] for a, _, at in pairs if isinstance(a, np.ndarray))
        varies = any(value.size and (value != value.flat[0]).any() for value in shown)
        return varies and moved.error <= limits.FLOAT16_ERROR

    def _shuffled(self, value: Any) -> Any:
        where = self.suspected(value)
        return value if where is None else np.where(where, np.roll(np.flip(value, 1), 1, 0), value)


def blanked(expected: Any, actual: Any, hidden: Array | None) -> Any:
    """With the expected values at hidden positions. NaN stays: it survives a product with 0."""
    if hidden is None or expected.dtype.kind not in "fiub":
        return actual
    is_like = (np.shape(actual), getattr(actual, "dtype", None)) == (hidden.shape, expected.dtype)
    return np.where(hidden & np.isfinite(actual), expected, actual) if is_like else actual
