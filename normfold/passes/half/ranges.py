"""How large each float tensor gets, by running the model in float32."""

import math
from dataclasses import dataclass

import numpy as np
import onnx

from normfold.errors import RunError
from normfold.graph import ifs, nodes
from normfold.graph.dataflow import Dataflow
from normfold.inputs import files, special_ids
from normfold.inputs.samples import made_up
from normfold.inputs.sizes import Implied
from normfold.io import tensors
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import MASKED, Array
from normfold.options import Feeds
from normfold.providers import HOME
from normfold.runners import half, stepwise
from normfold.runners.model import StreamingRunner
from normfold.runners.runtime import Runtime

_MADE_UP = 3  # Samples; the last has negative numbers.
# These pass a weight on as it is, so it need not be run through them.
CARRIERS = nodes.LAYOUT_OPS | nodes.CASTS | {"DequantizeLinear", "Constant"}


@dataclass
class Size:
    """Of the finite values: the largest magnitude, that without fills, the least value and RMS."""

    peak: float = 0.0
    unfilled: float = 0.0
    least: float = math.inf
    rms: float = math.inf
    is_binary: bool = True
    is_finite: bool = True

    def include(self, array: Array) -> None:
        values = array[np.isfinite(array)] if not np.isfinite(array).all() else array
        self.is_finite &= values is array
        if values.size:
            low, high = float(values.min()), float(values.max())
            self.peak, self.least = max(self.peak, high, -low), min(self.least, low)
            self.is_binary = self.is_binary and low >= 0 and high <= 1 and not (values % 1).any()
            least = low if low > -MASKED else float(values.min(where=values > -MASKED, initial=0))
            self.unfilled = max(self.unfilled, high, -least)
            self.rms = min(
                self.rms, math.sqrt(np.square(values, dtype=np.float64).mean()) or math.inf
            )


class Ranges:
    """Of the tensors of an opened model's main graph. Raises `RunError` if a way does not run."""

    def __init__(self, model: StoredModel, runtime: Runtime, implied: Implied) -> None:
        self._model, self._weights = model, dict[str, Size]()
        self.is_given, self._has_special_ids = runtime.settings.inputs is not None, False
        self.flow = Dataflow(model, ())
        self.sizes: dict[str, Size] = {}
        self.types: dict[str, int] = {}
        runtime.settings.progress("Measuring ranges", 0, 1)
        ways = [StreamingRunner(runtime, HOME, half.in_float32(way)) for way in ifs.ways(model)]
        # One input for each way.
        self.feeds = [self._measure_way(way, implied, is_forced=len(ways) > 1) for way in ways]
        self.flow = Dataflow(model, self.feeds[0])

    @property
    def basis(self) -> str:
        usual = "your inputs" if self.is_given else "made-up inputs"
        return usual + " and the special ids" * self._has_special_ids

    def _measure_way(self, runner: StreamingRunner, implied: Implied, *, is_forced: bool) -> Feeds:
        settings = runner.runtime.settings
        given = (
            [] if settings.inputs is None else files.batches(settings.inputs, runner.model.proto)
        )
        taken = [feeds for feeds in given if self._takes(runner, feeds, must=not is_forced)]
        if not taken:  # The user's inputs may all be for the other branch.
            self.is_given, taken = False, made_up(runner, implied, _MADE_UP).feeds
            for feeds in taken:
                self._takes(runner, feeds, must=True)
        flow = Dataflow(runner.model, taken[0])
        if special := [*special_ids.variations(taken[len(taken) > 1], flow, settings.seed)]:
            one_by_one = (self._takes(runner, feeds, must=False) for feeds in special)
            self._has_special_ids |= self._takes(runner, *special, must=False) or any([*one_by_one])
        return taken[0]

    def _takes(self, runner: StreamingRunner, *inputs: Feeds, must: bool) -> bool:
        """Measure inputs of one shape, if the model takes them."""
        try:
            self._measure(runner.runtime, Dataflow(runner.model, inputs[0]), *inputs)
        except RunError:
            if must:
                raise
            return False
        return True

    def _measure(self, runtime: Runtime, flow: Dataflow, feeds: Feeds, *more: Feeds) -> None:
        needed = (flow.nodes[index] for index in flow.behind(flow.outputs, ())[0])
        wanted = flow.inputs.union(
            name
            for node in needed
            for name in node.output
            if (name in flow.readers or name in flow.outputs)
            and (name in flow.dynamic or node.op_type not in CARRIERS)
        )
        for found in stepwise.trace(runtime, HOME, flow, feeds, wanted, *more):
            for name, value in found.items():
                if tensors.is_float(value):
                    own = name.removesuffix(half.INNER)
                    self.sizes.setdefault(own, Size()).include(
                        value.astype(np.float32, copy=False) if value.itemsize < 4 else value
                    )
                    usual = (
                        onnx.TensorProto.DOUBLE if value.itemsize == 8 else onnx.TensorProto.FLOAT
                    )
                    self.types[own] = self.flow.halves.get(own, usual)

    def of_stored(self, name: str, proto: onnx.TensorProto) -> Size:
        """A weight is read piece by piece; its `rms` is over all of it."""
        if name not in self._weights:
            tensor, size, energy = self._model.tensor(proto), Size(), 0.0
            is_large = tensor.nbytes >= tensors.LARGE_BYTES
            for piece in (
                (p for _, p in tensors.pieces(tensor)) if is_large else [tensors.read(tensor)]
            ):
                values = piece.astype(np.float64)
                size.include(values)
                energy += float(
                    np.square(values, where=np.isfinite(values), out=np.zeros_like(values)).sum()
                )
            size.rms = math.sqrt(energy / max(tensor.size, 1)) or math.inf
            self._weights[name] = size
        return self._weights[name]
