"""Measure the statistics of tensors over a data set, running each node only once per batch."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.errors import InputError, RunError
from normfold.graph import extract
from normfold.graph.facts.facts import Facts
from normfold.io import tensors
from normfold.io.tensors import Array
from normfold.options import Feeds
from normfold.runners.runtime import Runtime, Session, widened
from normfold.runners.stepwise import Stepwise


@dataclass
class Moments:
    """Mean and population variance per channel, merged batch by batch without cancellation."""

    count: int = 0
    mean: Array = field(default_factory=lambda: np.zeros(()))
    _squares: Array = field(default_factory=lambda: np.zeros(()))

    def add(self, batch: Array, axis: int) -> None:
        channels_first = np.moveaxis(batch, axis, 0).astype(np.float64, order="C")
        rows = channels_first.reshape(batch.shape[axis], -1)
        if not (count := rows.shape[1]):
            return
        with np.errstate(all="ignore"):
            mean = rows.mean(1)
            rows -= mean[:, None]
            total, delta = self.count + count, mean - self.mean
            own = np.einsum("ij,ij->i", rows, rows)
            self._squares = self._squares + own + delta**2 * (self.count * count / total)
            self.mean = self.mean + delta * (count / total)
        self.count = total

    @property
    def variance(self) -> Array:
        return self._squares / max(self.count, 1)


class Meter:
    """Moves through a graph that is being edited with all the data, and measures on the way."""

    def __init__(self, facts: Facts, runtime: Runtime, batches: Iterable[Feeds]) -> None:
        self._facts, self._runtime, self._steps = facts, runtime, Stepwise(runtime.scratch)
        self._done: set[ir.Node] = set()
        seen: dict[str, set[object]] = defaultdict(set)
        for number, feeds in enumerate(batches):
            for name, array in feeds.items():
                _require_numbers(name, array, number)
                if len(seen[name]) < 2 and array.size:
                    seen[name] |= {array.min(), array.max()}
            self._steps.add_batch(widened(feeds))
        if all(len(values) < 2 for values in seen.values()):
            raise InputError("the calibration data is one number throughout; give real samples")
        # By value, not by name: a rewrite hands a name on to the value that takes its place.
        self._held = {value for value in facts.model.graph.inputs if value.name in seen}

    def measure(self, value: ir.Value, axis: int) -> Moments:
        order, sources = extract.behind(
            [value], lambda item: None if item in self._held else item.producer(), extract.needs
        )
        self._done.update(order)
        made = (output for node in order for output in node.outputs)
        kept = [item for item in made if item is value or self._is_worth_holding(item)]
        fed = [source for source in sources if source in self._held]

        def load(like: Feeds) -> AbstractContextManager[Session]:
            piece = extract.Piece(self._facts.model.opset_imports.items())
            for source in sources:
                if source in self._held:
                    piece.add_input(_name(source), self._type(source, like[_name(source)]))
                elif source.const_value is not None:
                    piece.add_constant(_name(source), source.const_value)
            for node in order:
                piece.add_node(node)
            for output in kept or [value]:
                piece.add_output(_name(output))
            return self._runtime.session(piece.model, self._runtime.settings.providers[0])

        moments, lasting = Moments(), set(kept)
        try:
            for outputs, _ in self._steps.advance(load, [*map(_name, fed)], [*map(_name, kept)]):
                moments.add(outputs[_name(value)], axis)
                # A sequence or a string is computed again where it is needed.
                lasting -= {item for item in kept if not _is_numeric(outputs[_name(item)])}
        except RunError as error:
            raise InputError(f"the model does not run on the calibration data: {error}") from None
        spent = {item for item in fed if not (self._is_needed(item) or item.is_graph_input())}
        self._steps.forget(map(_name, spent | set(kept) - lasting))
        self._held = (self._held | lasting) - spent
        return moments

    def _is_needed(self, value: ir.Value) -> bool:
        return any(node not in self._done for node, _ in value.uses())

    def _is_worth_holding(self, value: ir.Value) -> bool:
        return self._is_needed(value) and not self._facts.is_constant(value)

    def _type(self, value: ir.Value, array: Array) -> ir.DataType:
        """bfloat16 is held as float32."""
        dtype = self._facts.dtype(value)
        if dtype is not None and dtype in tensors.HALF_TYPES:
            return dtype
        return ir.DataType.from_numpy(array.dtype)


def _name(value: ir.Value) -> str:
    return value.name or ""


def _is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind != "O"


def _require_numbers(name: str, value: Any, batch: int) -> None:
    if not _is_numeric(value):
        raise InputError(f"calibration takes numeric tensors only, and '{name}' is none")
    if tensors.is_float(value) and not np.isfinite(value).all():
        raise InputError(
            f"'{name}' has NaN or infinity in batch {batch} of the calibration data; "
            "remove that batch"
        )
