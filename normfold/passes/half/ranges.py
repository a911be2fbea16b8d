"""How large each float tensor gets, by running the model in float32."""

import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx

from normfold.errors import RunError
from normfold.graph import nodes
from normfold.graph.dataflow import Dataflow
from normfold.inputs import special_ids
from normfold.inputs.samples import gather
from normfold.inputs.sizes import Implied
from normfold.io import tensors
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import MASKED, Array
from normfold.options import Feeds
from normfold.runners import half, stepwise
from normfold.runners.model import StreamingRunner
from normfold.runners.runtime import HOME, Runtime

_MADE_UP = 3  # Samples; the last has negative numbers.
# These pass a weight on as it is, so it need not be run through them.
CARRIERS = nodes.LAYOUT_OPS | nodes.CASTS | {"DequantizeLinear", "Constant"}


@dataclass
class Size:
    """Of the finite values: the largest magnitude, the same without fills, and the least RMS."""

    peak: float = 0.0
    unfilled: float = 0.0
    rms: float = math.inf
    is_binary: bool = True

    def include(self, array: Array) -> None:
        values = array[np.isfinite(array)] if not np.isfinite(array).all() else array
        if values.size:
            low, high = float(values.min()), float(values.max())
            self.peak = max(self.peak, high, -low)
            self.is_binary = self.is_binary and low >= 0 and high <= 1 and not (values % 1).any()
            least = low if low > -MASKED else float(values.min(where=values > -MASKED, initial=0))
            self.unfilled = max(self.unfilled, high, -least)
            self.rms = min(
                self.rms, math.sqrt(np.square(values, dtype=np.float64).mean()) or math.inf
            )


class Ranges:
    """Of the main graph's tensors. Raises `RunError` if the model does not run."""

    def __init__(self, model: StoredModel, runtime: Runtime, implied: Implied) -> None:
        self._model, self._weights = model, dict[str, Size]()
        wide = half.in_float32(model)
        is_given = runtime.settings.inputs is not None
        usual = gather(
            StreamingRunner(runtime, HOME, wide), implied, None if is_given else _MADE_UP
        )
        self.feeds: Feeds = usual.feeds[0]
        self.flow, flow = Dataflow(model, self.feeds), Dataflow(wide, self.feeds)
        self.sizes: dict[str, Size] = {}
        self.types: dict[str, int] = {}
        runtime.settings.progress("Measuring ranges", 0, 1)
        for feeds in usual.feeds:
            self._measure(runtime, flow, feeds)
        special = list(
            special_ids.variations(usual.feeds[len(usual.feeds) > 1], flow, runtime.settings.seed)
        )
        for feeds in special:
            with suppress(RunError):  # The model does not take them.
                self._measure(runtime, flow, feeds)
        self.is_given = is_given
        self.basis = (
            "your inputs" if is_given else "made-up inputs"
        ) + " and the special ids" * bool(special)

    def _measure(self, runtime: Runtime, flow: Dataflow, feeds: Feeds) -> None:
        needed = (flow.nodes[index] for index in flow.behind(flow.outputs, ())[0])
        wanted = flow.inputs.union(
            name
            for node in needed
            for name in node.output
            if (name in flow.readers or name in flow.outputs)
            and (name in flow.dynamic or node.op_type not in CARRIERS)
        )
        for found in stepwise.trace(runtime, HOME, flow, feeds, wanted):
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
