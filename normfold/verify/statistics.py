"""Measure the statistics of tensors over a data set, running each node only once per batch."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

from normfold.errors import InputError
from normfold.graph import tensors
from normfold.graph.facts import Facts
from normfold.graph.tensors import Array
from normfold.options import Feeds
from normfold.verify import compare, excerpts
from normfold.verify.excerpts import Excerpt
from normfold.verify.process import RunError
from normfold.verify.runtime import Runtime


@dataclass
class Moments:
    """Mean and population variance per channel, merged batch by batch without cancellation."""

    count: int = 0
    mean: Array = field(default_factory=lambda: np.zeros(()))
    _squares: Array = field(default_factory=lambda: np.zeros(()))

    def add(self, batch: Array, axis: int) -> None:
        rows = (
            np.moveaxis(batch, axis, 0).astype(np.float64, order="C").reshape(batch.shape[axis], -1)
        )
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


class Sweep:
    """Moves through the graph with all the data. Tensors still needed wait on disk."""

    def __init__(self, facts: Facts, runtime: Runtime, batches: Iterable[Feeds]) -> None:
        self._facts, self._runtime = facts, runtime
        self._files: dict[ir.Value, tuple[list[Path], ir.DataType]] = {}
        self._done: set[ir.Node] = set()
        self._batches = 0
        inputs = {value.name: value for value in facts.model.graph.inputs}
        seen: dict[str, set[object]] = defaultdict(set)
        for feeds in batches:
            for name, array in feeds.items():
                if compare.is_float(array) and not np.isfinite(array).all():
                    raise InputError(
                        f"'{name}' has NaN or infinity in batch {self._batches} of the "
                        "calibration data; remove that batch"
                    )
                self._store(inputs[name], array)
                if len(seen[name]) < 2 and array.size:
                    seen[name] |= {array.min(), array.max()}
            self._batches += 1
        if all(len(values) < 2 for values in seen.values()):
            raise InputError("the calibration data is one number throughout; give real samples")

    def measure(self, value: ir.Value, axis: int) -> Moments:
        order, sources = excerpts.behind([value], self._files.__contains__)
        self._done.update(order)
        made = [output for node in order for output in node.outputs]
        kept = [
            v for v in made if v is value or (self._is_needed(v) and v not in self._facts.constants)
        ]
        fed = [source for source in sources if source in self._files]
        excerpt = Excerpt(self._facts)
        for source in sources:
            if source in self._files:
                excerpt.add_input(source.name or "", self._files[source][1])
            elif source.const_value is not None:
                excerpt.add_constant(source.name or "", source.const_value)
        for node in order:
            excerpt.add_node(node)
        for output in kept or [value]:
            excerpt.add_output(output.name or "")
        moments = Moments()
        try:
            with self._runtime.session(
                excerpt.snapshot, self._runtime.settings.providers[0]
            ) as run:
                for batch in range(self._batches):
                    outputs = run.run(
                        {v.name or "": np.load(self._files[v][0][batch]) for v in fed}
                    )
                    moments.add(outputs[value.name or ""], axis)
                    for output in kept:
                        self._store(output, outputs[output.name or ""])
        except RunError as error:
            raise InputError(f"the model does not run on the calibration data: {error}") from None
        for source in fed:
            if not self._is_needed(source) and not source.is_graph_input():
                for path in self._files.pop(source)[0]:
                    path.unlink()
        return moments

    def _is_needed(self, value: ir.Value) -> bool:
        return any(node not in self._done for node, _ in value.uses())

    def _store(self, value: ir.Value, array: object) -> None:
        if not isinstance(array, np.ndarray) or array.dtype.kind == "O":
            if value.is_graph_input():
                raise InputError(
                    f"calibration takes numeric tensors only, and '{value.name}' is none"
                )
            return  # It is computed again where it is needed.
        if array.dtype.name == "bfloat16":
            array = array.astype(np.float32)
        if value not in self._files:
            dtype = self._facts.dtype(value)
            is_widened = dtype is not None and dtype in tensors.HALF_TYPES
            stored = dtype if dtype and is_widened else ir.DataType.from_numpy(array.dtype)
            self._files[value] = [], stored
        self._files[value][0].append(self._runtime.scratch.keep(array))
