"""Hold each tensor that is scaled or transposed on purpose to that relation to its old self."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from normfold import providers
from normfold.graph.dataflow import Dataflow
from normfold.graph.editable_model import EditableModel
from normfold.graph.recoding import PLAIN, Form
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
        self._expected = self._sampled(forms)

    def result(self) -> Comparison:
        actual = self._sampled(dict.fromkeys(self._expected, PLAIN))
        gaps = {v.name or "": metrics.gap(old, actual[v]) for v, old in self._expected.items()}
        worst = max(gaps, key=lambda name: gaps[name].error, default="the changed tensors")
        subject = Comparison("rewrite", worst, providers.of(HOME).name, Verdict.INCONCLUSIVE)
        subject.detail = "against its old self"
        limit = formats.limit(self._model.source)
        return metrics.judge(subject, gaps.get(worst, metrics.Gap()), limit)

    def _sampled(self, forms: Mapping[ir.Value, Form]) -> dict[ir.Value, Array]:
        """Some elements of each tensor, as they are in that form."""
        facts, stored = self._model.facts, half.in_float32(self._model.snapshot(as_declared=True))
        if not self._inputs:
            runner = ModelRunner(self._runtime, HOME, stored)
            self._inputs = gather(runner, Implied.of(facts), count=1).feeds
        every = bodies.places(facts.model.graph)
        places = {place: v for place, v in every if v in forms and facts.is_activation(v)}
        flow, found = Dataflow(stored, self._inputs[0]), dict[ir.Value, Array]()
        for place, array in bodies.trace(self._runtime, flow, self._inputs, places.__contains__):
            form = forms[places[place]]
            some = array.transpose(form.order or range(array.ndim)).flat[
                :: array.size // _ELEMENTS + 1
            ]
            found.setdefault(places[place], some.astype(np.float64) * 2.0**form.exponent)
        return found
