"""Run the candidate one node at a time, on its own values or on the reference's."""

import copy
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.graph.dataflow import Dataflow
from normfold.io import tensors
from normfold.options import Feeds
from normfold.runners.model import ModelRunner
from normfold.runners.scratch import fetched
from normfold.verify.measure import noise
from normfold.verify.measure.unsigned import with_unsigned_weights
from normfold.verify.pair import codes
from normfold.verify.pair.activations import Activations


class Steps:
    """Holds a value for each of the candidate's tensors that has been reached."""

    def __init__(
        self, candidate: ModelRunner, flow: Dataflow, truth: Activations, feeds: Feeds
    ) -> None:
        self._candidate, self._flow, self._truth = candidate, flow, truth
        self._own: Feeds = dict(feeds)
        self._borrowed: dict[str, str] = {}
        self._raw = codes.raw_tensors(flow) - flow.outputs.keys()

    def fork(self) -> "Steps":
        """With the same values, which can then be changed apart."""
        other = copy.copy(self)
        other._own, other._borrowed = dict(self._own), dict(self._borrowed)
        return other

    def is_worth_running(self, outputs: list[str]) -> bool:
        """Sizes and codes are computed along with the layer that reads them."""
        is_data = self._flow.varying.intersection(outputs) and not self._raw.issuperset(outputs)
        return bool(is_data or self._flow.outputs.keys() & outputs)

    def __contains__(self, name: object) -> bool:
        return name in self._own or name in self._borrowed

    def keep(self, name: str, value: Any) -> None:
        self._borrowed.pop(name, None)
        self._own[name] = self._candidate.runtime.scratch.keep_if_large(value)

    def borrow(self, name: str, partner: str, own: Any = None) -> None:
        """Go on with the reference's value; but with the `own` fills, which fit the own type."""
        if tensors.is_float(own) and (fills := noise.is_fill(self._truth[partner], own)).any():
            self.keep(name, np.where(fills, own, self._typed(name, self._truth[partner])))
        else:
            self._own.pop(name, None)
            self._borrowed[name] = partner

    def value(self, name: str) -> Any:
        if name in self._borrowed:
            return self._typed(name, self._truth[self._borrowed[name]])
        return fetched(self._own[name])

    def _typed(self, name: str, value: Any) -> Any:
        if not tensors.is_float(value):
            return value
        if (half := self._flow.halves.get(name)) is None:
            return value.astype(np.float32) if value.itemsize < 4 else value
        dtype = ir.DataType(half)
        most = float(tensors.limits(dtype).max)  # So that an overflow counts only where it arises.
        return np.asarray(np.clip(value.astype(np.float32), -most, most)).astype(dtype.numpy())

    def starts(self, outputs: list[str]) -> set[str]:
        return self._flow.behind(outputs, self)[1]

    def run(self, outputs: list[str]) -> Feeds:
        indices, starts = self._flow.behind(outputs, self)
        return self.run_nodes(indices, {name: self.value(name) for name in sorted(starts)}, outputs)

    def run_nodes(self, indices: list[int], feeds: Feeds, outputs: list[str]) -> Feeds:
        return self._candidate.of(self._flow.piece(indices, feeds, outputs)).run_piece([feeds])[0]

    def run_unsigned(self, indices: list[int], starts: list[str], end: str) -> Any:
        """The result with uint8 weights; None if the nodes have no int8 ones."""
        feeds = {name: self.value(name) for name in starts}
        piece = with_unsigned_weights(self._flow.piece(indices, feeds, [end]))
        return None if piece is None else self._candidate.of(piece).run_piece([feeds])[0][end]
