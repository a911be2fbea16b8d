"""Two models on one input, and the stretches of them that stand for each other."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.graph import codes
from normfold.graph.dataflow import Dataflow
from normfold.io import tensors
from normfold.options import Feeds
from normfold.runners.model import ModelRunner
from normfold.verify.pair.activations import Activations
from normfold.verify.pair.twins import Twins


@dataclass(frozen=True)
class Segment:
    """Names are the candidate's, except in `old_end`, `old_starts` and the values of `starts`."""

    end: str
    old_end: str
    nodes: tuple[int, ...]
    old_nodes: tuple[int, ...]
    starts: tuple[tuple[str, str], ...]
    old_starts: tuple[str, ...]


class Sides:
    """If they are `lossy`, a tensor may stand for one in another number format."""

    def __init__(
        self, runners: tuple[ModelRunner, ModelRunner], feeds: Feeds, *, lossy: bool
    ) -> None:
        self.reference, self.candidate = (
            side.of(codes.with_real_values(side.model)) if lossy else side for side in runners
        )
        self.feeds, self.is_lossy, self.settings = feeds, lossy, self.candidate.runtime.settings
        self.old = Dataflow(self.reference.model, feeds)
        self.new = Dataflow(self.candidate.model, feeds)
        self.twins = Twins(self.old, self.new)
        self.truth = Activations(self.reference, self.old, feeds, any_half=lossy)

    def old_piece(self, segment: Segment, like: Feeds) -> ModelRunner:
        return self.reference.of(self.old.piece(segment.old_nodes, like, [segment.old_end]))

    def new_piece(self, segment: Segment, like: Feeds) -> ModelRunner:
        return self.candidate.of(self.new.piece(segment.nodes, like, [segment.end]))

    def typed(self, name: str, value: Any) -> Any:
        """A value of the reference, as this tensor of the candidate holds it."""
        if not self.is_lossy or not tensors.is_float(value):
            return value
        if (half := self.new.halves.get(name)) is None:
            return value.astype(np.float32) if value.itemsize < 4 else value
        dtype = ir.DataType(half)
        most = float(tensors.limits(dtype).max)  # So that an overflow counts only where it arises.
        return np.asarray(np.clip(value.astype(np.float32), -most, most)).astype(dtype.numpy())

    def ops(self, segment: Segment) -> str:
        """The candidate's nodes, for a message."""
        nodes = [self.new.nodes[index] for index in segment.nodes]
        nodes = [node for node in nodes if self.new.varying.intersection(node.output)] or nodes
        nodes = [node for node in nodes if node.op_type != "Cast"] or nodes
        return ", ".join(f"{node.op_type} '{node.name or node.output[0]}'" for node in nodes[:4])
