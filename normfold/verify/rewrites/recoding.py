"""Hold each tensor that is given another form on purpose to that relation to its old self."""

from collections.abc import Container, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from normfold import providers
from normfold.graph.dataflow import Dataflow
from normfold.graph.editable_model import EditableModel
from normfold.graph.recoding import Form
from normfold.inputs.samples import gather
from normfold.inputs.sizes import Implied
from normfold.io.tensors import Array
from normfold.options import Feeds
from normfold.providers import HOME
from normfold.records import Comparison, Verdict
from normfold.runners import bodies, half
from normfold.runners.model import ModelRunner
from normfold.runners.runtime import Runtime
from normfold.verify.measure import formats, metrics

_ELEMENTS = 4096  # Of each tensor. A wrong factor or order shows in nearly any.


class RecodingCheck:
    """Made before a recoding is applied, and asked afterwards. Both runs are in float32."""

    def __init__(
        self,
        model: EditableModel,
        runtime: Runtime,
        forms: Mapping[ir.Value, Form],
        inputs: list[Feeds],
    ) -> None:
        """Without `inputs`, it finds one. Raises `RunError` if the model does not run."""
        self._model, self._runtime, self._inputs = model, runtime, inputs
        self._forms, self._expected = forms, dict[ir.Value, Array]()
        for value, array in self._traced(forms):
            form = forms[value]
            turned = array.transpose(form.order or range(array.ndim))
            self._expected.setdefault(value, _some(turned) * 2.0**form.exponent)

    def result(self) -> Comparison:
        actual: dict[ir.Value, Array] = {}
        for value, array in self._traced(self._expected):
            actual.setdefault(value, self._as_compared(value, array))
        gaps = {v.name or "": metrics.gap(old, actual[v]) for v, old in self._expected.items()}
        worst = max(gaps, key=lambda name: gaps[name].error, default="the changed tensors")
        subject = Comparison("rewrite", worst, providers.of(HOME).name, Verdict.INCONCLUSIVE)
        subject.detail = "against its old self"
        limit = formats.limit(self._model.source)
        return metrics.judge(subject, gaps.get(worst, metrics.Gap()), limit)

    def _as_compared(self, value: ir.Value, array: Array) -> Array:
        """Centring rounds anew, which adds up over the layers. So only the mean left counts."""
        if not (axis := self._forms[value].centred):
            return _some(array)
        mean = array.mean(axis, np.float64, keepdims=True)
        return np.asarray(self._expected[value] + _some(np.broadcast_to(mean, array.shape)))

    def _traced(self, values: Container[ir.Value]) -> Iterator[tuple[ir.Value, Array]]:
        facts, stored = self._model.facts, half.in_float32(self._model.snapshot(as_declared=True))
        if not self._inputs:
            runner = ModelRunner(self._runtime, HOME, stored)
            self._inputs = gather(runner, Implied.of(facts), count=1).feeds
        every = bodies.places(facts.model.graph)
        places = {place: v for place, v in every if v in values and facts.is_activation(v)}
        flow = Dataflow(stored, self._inputs[0])
        for place, array in bodies.trace(self._runtime, flow, self._inputs, places.__contains__):
            yield places[place], array


def _some(array: Array) -> Array:
    return array.flat[:: array.size // _ELEMENTS + 1].astype(np.float64)
