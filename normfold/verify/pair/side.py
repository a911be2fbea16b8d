"""One of two models, of which any tensor can be computed and any stretch run alone."""

from collections.abc import Callable, Collection, Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import onnx

from normfold.errors import RunError
from normfold.graph.dataflow import Dataflow
from normfold.graph.editable_model import EditableModel
from normfold.io import protos
from normfold.io.tensors import Array
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds
from normfold.runners import stepwise
from normfold.runners.model import ModelRunner
from normfold.runners.runner import Runner
from normfold.verify.measure import formats
from normfold.verify.measure.formats import Format, Precision

_MEASURING = ("Shape", "Size")
_SELECTIONS = ("NonMaxSuppression", "TopK")


class Side(Dataflow):
    """A model on one provider. Whatever fails to run raises `RunError`."""

    def __init__(self, runner: ModelRunner, fed: Iterable[str]) -> None:
        super().__init__(runner.model, fed)
        self.runner, self.provider, self.settings = runner, runner.provider, runner.runtime.settings

    @cached_property
    def formats(self) -> list[set[Format]]:
        """For each node, those that are coarser than float32."""
        return [formats.of_node(node, self) for node in self.nodes]

    @cached_property
    def precisions(self) -> dict[str, Precision]:
        return formats.by_output(self)

    @cached_property
    def lists(self) -> set[str]:
        """The tensors whose rows a selection picked, less a TopK's own, whose order counts."""
        picking = [n for n in self.nodes if any(i.op_type in _SELECTIONS for i in protos.walk([n]))]
        ranked = (name for node in picking if node.op_type == "TopK" for name in node.output)
        kept = self.reached(ranked, lambda node, _: Trait.LAYOUT | Trait.CAST in table.of(node))
        return set(self.reached(name for node in picking for name in node.output)).difference(kept)

    @cached_property
    def timed(self) -> set[str]:
        """The tensors whose length follows from coarse values, as from rounded durations."""
        coarse = (name for name in self._coarse() if self.maker(name).op_type not in _MEASURING)
        rounded = set(self.reached(coarse, lambda node, _: node.op_type not in _MEASURING))
        sizing = (
            node
            for node in self.nodes
            if any(at in table.of(node).sizes and n in rounded for at, n in enumerate(node.input))
        )
        return set(self.reached(node.output[0] for node in sizing))

    def coarse_outputs(self) -> set[str]:
        """Those with such a format anywhere behind them, in a weight too."""
        return self.outputs.keys() & self.reached(self._coarse())

    def _coarse(self) -> list[str]:
        made = (name for node in compress(self.nodes, self.formats) for name in node.output)
        return [*self.halves, *made]

    def overflow(self, feeds: Feeds) -> str:
        """A clause that names the op at which float16 first passes 65504, if it does.

        Minus infinity counts only if NaN follows, as masks hold it too.
        """
        halves = {name for name, dtype in self.halves.items() if dtype == onnx.TensorProto.FLOAT16}
        below = ""
        with suppress(RunError):  # This only adds to a message.
            for name, array in self.traced(halves & self.varying - self.inputs, feeds):
                if not isinstance(array, np.ndarray):
                    continue
                clause = f"overflows float16 at {self.maker(name).op_type} '{name}'"
                if np.isposinf(array).any():
                    return clause
                if np.isneginf(array).any():
                    below = clause
                elif np.isnan(array).any():
                    return "" if self.maker(name).op_type == "Softmax" else below
        return ""

    def traced(self, names: Collection[str], feeds: Feeds) -> Iterator[tuple[str, Any]]:
        """In their order, with only a few in memory at a time."""
        for found in stepwise.trace(self.runner.runtime, self.provider, self, feeds, names):
            yield from found.items()

    def value(self, name: str, feeds: Feeds) -> Array:
        for _, value in self.traced({name}, feeds):
            return np.asarray(value)
        raise RunError(f"'{name}' is not in the main graph")

    def computed(self, names: list[str], known: Container[str], get: Callable[[str], Any]) -> Feeds:
        """From the nearest tensors that are `known`."""
        indices, starts = self.behind(names, known)
        feeds = {name: get(name) for name in sorted(starts)}
        return self.runner.of(self.piece(indices, feeds, names)).run_piece([feeds])[0]

    def stretch(self, end: str, stops: Container[str], through: Container[str] = ()) -> "Stretch":
        indices, starts = self.behind([end], stops, through)
        return Stretch(self, end, tuple(indices), tuple(sorted(starts)))


@dataclass
class Models:
    """The two that are compared. The `coarse` outputs must only not be broken: layers decide."""

    reference: Runner
    candidate: ModelRunner
    fed: Collection[str]
    coarse: Collection[str] = ()
    has_twin: bool = False  # An export of the reference has shown the layers.
    is_exact: bool = False  # The reference, on purpose. The candidate's rounding then sets limits.

    @cached_property
    def new(self) -> Side:
        return self._side(self.candidate)

    @cached_property
    def old(self) -> Side:
        """The candidate's graph stands in for a reference that has none."""
        model = self.candidate.beside(self.reference)
        return self._side(model) if model else self.new

    @property
    def has_graph(self) -> bool:
        return self.reference.graph() is not None

    def _side(self, runner: ModelRunner) -> Side:
        """Converters append their Casts, and runtimes take nodes in any order."""
        side = Side(runner, self.fed)
        if all(side.position.get(name, -1) < min(at) for name, at in side.readers.items()):
            return side
        return Side(runner.of(EditableModel(runner.model).snapshot(as_declared=True)), self.fed)


@dataclass(frozen=True)
class Stretch:
    """The nodes of one model that compute `end` from `starts`."""

    side: Side
    end: str
    indices: tuple[int, ...]
    starts: tuple[str, ...]

    @property
    def nodes(self) -> list[onnx.NodeProto]:
        return [self.side.nodes[index] for index in self.indices]

    def having(self, traits: Trait) -> list[onnx.NodeProto]:
        return [node for node in self.nodes if traits in table.of(node)]

    def alone(self, like: Feeds) -> ModelRunner:
        return self.side.runner.of(self.side.piece(self.indices, like, [self.end]))

    def run(self, feeds: Feeds) -> Any:
        return self.alone(feeds).run_piece([feeds])[0][self.end]


@dataclass(frozen=True)
class Segment:
    """Stretches of two models that stand for each other, and the coarsest format that counts."""

    old: Stretch
    new: Stretch
    partners: tuple[str, ...]  # The reference's tensors for the candidate's starts.
    format: Format

    @property
    def is_lossy(self) -> bool:
        return self.format is not Format.FLOAT32

    @property
    def has_fixed_range(self) -> bool:
        return any(table.of(node).output_scale is not None for node in self.new.nodes)
