"""Hold each tensor that is scaled on purpose to its relation: new == k·old."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from normfold import providers
from normfold.graph.dataflow import Dataflow
from normfold.graph.editable_model import EditableModel
from normfold.io.tensors import Array
from normfold.options import Feeds
from normfold.providers import HOME
from normfold.records import Comparison, Verdict
from normfold.runners import bodies, half
from normfold.runners.runtime import Runtime
from normfold.verify.measure import metrics, precision

_ELEMENTS = 4096  # Of each tensor. A wrong factor shows in any.


class ScalingCheck:
    """Made before the factors are applied, and asked afterwards. Both runs are in float32."""

    def __init__(
        self,
        model: EditableModel,
        runtime: Runtime,
        factors: Mapping[ir.Value, float],
        inputs: list[Feeds],
    ) -> None:
        self._model, self._runtime, self._factors, self._inputs = model, runtime, factors, inputs
        self._before = self._sampled(factors)

    def result(self) -> Comparison:
        after = self._sampled(self._before)
        gaps = {
            value.name or "": metrics.gap(old * self._factors[value], after[value])
            for value, old in self._before.items()
        }
        worst = max(gaps, key=lambda name: gaps[name].error, default="the scaled tensors")
        subject = Comparison("rewrite", worst, providers.of(HOME).name, Verdict.INCONCLUSIVE)
        subject.detail = "against its scaled self"
        limit = metrics.PIECE_LIMITS[precision.of(self._model.source)]
        return metrics.judge(subject, gaps.get(worst, metrics.Gap()), limit)

    def _sampled(self, values: Iterable[ir.Value]) -> dict[ir.Value, Array]:
        wanted = {value for value in values if self._model.facts.is_activation(value)}
        places = {
            p: value for p, value in bodies.places(self._model.model.graph) if value in wanted
        }
        flow = Dataflow(half.in_float32(self._model.snapshot(as_declared=True)), self._inputs[0])
        found: dict[ir.Value, Array] = {}
        for place, array in bodies.trace(self._runtime, flow, self._inputs, places.__contains__):
            some = array.reshape(-1)[:: array.size // _ELEMENTS + 1]
            found.setdefault(places[place], some.astype(np.float64))
        return found
