"""Bring a candidate and its reference, of whatever kind, to one interface."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import onnx

from normfold import providers
from normfold.commands.modules import Fitting
from normfold.commands.prepared import Prepared, prepared
from normfold.commands.reporting import options_text
from normfold.errors import InputError, RunError
from normfold.graph import wrapping
from normfold.inputs.declared import required_inputs
from normfold.inputs.episodes import Script
from normfold.inputs.generate import Sample, require_usable
from normfold.inputs.recording import Recording
from normfold.inputs.samples import gather
from normfold.inputs.stepping import Stepping
from normfold.io import tensors
from normfold.io.stored_model import StoredModel
from normfold.options import Feeds
from normfold.records import Report
from normfold.runners.model import ModelRunner
from normfold.runners.recorded import RecordedRunner
from normfold.runners.runner import Runner
from normfold.runners.runtime import Runtime, widened
from normfold.runners.torch.checkpoint import Checkpoint
from normfold.verify.exported import Twin
from normfold.verify.pair import interface
from normfold.verify.pair.adapter import Adapter


class Pair(NamedTuple):
    """What goes through the gate. The `differences` of their interfaces fail it in any case."""

    reference: StoredModel | Runner
    candidate: Prepared
    differences: list[str]
    is_training: bool = False  # The reference.
    is_comparable: bool = True
    script: Script | None = None  # Recorded steps.
    has_text: bool = False  # They were recorded from prompts.
    twin: Twin | None = None  # Of a module.


class Pairing:
    """With `bridges_floats`, another float type at the ends is no difference."""

    def __init__(
        self,
        runtime: Runtime,
        report: Report,
        adapter: Adapter,
        *,
        to_eval: bool,
        bridges_floats: bool,
    ) -> None:
        self._runtime, self._report, self._adapter = runtime, report, adapter
        self._to_eval, self._bridges_floats = to_eval, bridges_floats or adapter.freely

    def _prepared(self, model: StoredModel) -> Prepared:
        return prepared(model, self._runtime, self._report, self._to_eval)

    def _runner(self, model: StoredModel, provider: str | None = None) -> ModelRunner:
        return ModelRunner(self._runtime, provider or self._runtime.settings.providers[0], model)

    def of_models(
        self, reference: StoredModel, candidate: StoredModel, provider: str | None
    ) -> Pair:
        retyped = self._retyped(reference, candidate)
        sources = self._adapter.inputs(reference, candidate)
        self._runtime.settings = require_usable(sources[0], self._runtime.settings)
        old, new = map(self._prepared, sources)

        def values() -> tuple[Feeds, Feeds]:
            try:
                (sample,) = gather(self._runner(old.model, provider), old.implied, 1).usual
                return sample.outputs, self._runner(new.model).run([sample.feeds])[0]
            except RunError:  # The gate will say why.
                return {}, {}

        before, after = self._adapter.outputs(old.model, new.model, values)
        is_bridged = not interface.differences(before.proto, after.proto)
        candidate_side = new._replace(model=after, implied=old.implied)
        return Pair(before, candidate_side, retyped if is_bridged else [], old.is_training)

    def _retyped(self, reference: StoredModel, candidate: StoredModel) -> list[str]:
        if self._bridges_floats:
            return []
        return interface.other_types(reference.proto, candidate.proto, self._adapter.chosen_outputs)

    def of_recording(self, recording: Recording, candidate: StoredModel) -> Pair:
        stub = recording.interface(candidate.proto)
        retyped = self._retyped(stub, candidate)
        stub, adapted = self._adapter.inputs(stub, candidate)
        new = self._prepared(adapted)
        if (names := _input_names(new.model)) != (wanted := _input_names(stub)):
            return Pair(
                stub, new, [f"the inputs are {names}, and should be {wanted}"], is_comparable=False
            )

        def values() -> tuple[Feeds, Feeds]:
            feeds, outputs = recording.sets[0]
            try:
                return outputs, self._runner(new.model).run(
                    [_typed(feeds, stub.proto.graph.input)]
                )[0]
            except RunError:
                return {}, {}

        stub, model = self._adapter.outputs(stub, new.model, values)
        graph = stub.proto.graph
        others = interface.differences(stub.proto, model.proto, sizes=False)
        sets = [
            (_typed(a, graph.input), widened(_typed(b, graph.output))) for a, b in recording.sets
        ]
        about, provider = recording.about, self._runtime.settings.providers[0]
        made_with = about.provider, about.versions.get(providers.of(provider).engine.name)
        is_same = made_with == (provider, self._runtime.version(provider))
        is_same &= about.versions.get(f"{provider} options", "") == options_text(
            self._runtime, provider
        )
        runner = RecordedRunner(sets, about.limits, provider if is_same else "", recording.extras)
        pair = Pair(runner, new._replace(model=model), others or retyped, is_comparable=not others)
        if not recording.episodes or others:
            return pair
        episodes = [
            [
                Sample(_typed(s.feeds, graph.input), widened(_typed(s.outputs, graph.output)))
                for s in own
            ]
            for own in recording.episodes
        ]
        stepping = Stepping.of(model, about.steps.state)
        if stepping.state.links != about.steps.state or not episodes[0][0].outputs:
            raise InputError("the recorded steps do not fit these outputs; drop --output")
        script = Script(stepping, episodes, limits=about.steps.limits)
        return pair._replace(script=script, has_text=about.steps.has_text)

    def of_module(self, module: object, candidate: StoredModel) -> Pair:
        """Or of a checkpoint."""
        if self._bridges_floats and not _is_half(module):
            candidate = wrapping.with_types_of(_in_float32(candidate), candidate)
        self._runtime.settings = require_usable(candidate, self._runtime.settings)
        new = self._prepared(candidate)
        _, model = self._adapter.outputs(new.model, new.model, lambda: ({}, {}))
        judged = [info.name for info in model.proto.graph.output]
        fitting = Fitting(self._runner(new.model), new.implied, judged)
        runner = (
            fitting.of_checkpoint(module)
            if isinstance(module, Checkpoint)
            else fitting.runner(module)
        )
        self._report.notes += fitting.notes
        pair = Pair(runner, new._replace(model=model), [])
        try:
            fresh, submodules = fitting.export(runner)
        except RunError as error:
            return pair._replace(twin=Twin(None, {}, str(error)))
        adapter = Adapter(freely=True, state=self._runtime.settings.state)
        before, after = adapter.inputs(self._prepared(fresh).model, model)
        both = adapter.outputs(before, after, lambda: ({}, {}))
        return pair._replace(twin=Twin(both, submodules))


def _is_half(module: Any) -> bool:
    parameters = module.parameters() if hasattr(module, "parameters") else ()
    return any(item.is_floating_point() and item.element_size() == 2 for item in parameters)


def _in_float32(model: StoredModel) -> StoredModel:
    """Only its inputs and outputs."""
    graph = model.proto.graph
    ends = onnx.GraphProto(input=required_inputs(model.proto), output=graph.output)
    for kind in (info.type.tensor_type for info in (*ends.input, *ends.output)):
        if kind.elem_type in tensors.HALF_TYPES:
            kind.elem_type = onnx.TensorProto.FLOAT
    return StoredModel(onnx.ModelProto(graph=ends))


def _input_names(model: StoredModel) -> list[str]:
    return [info.name for info in required_inputs(model.proto)]


def _typed(values: Feeds, infos: Iterable[onnx.ValueInfoProto]) -> Feeds:
    """The values for these inputs or outputs, which the adapter may have made narrower."""
    found = {}
    for info in (info for info in infos if info.name in values):
        found[info.name] = value = values[info.name]
        if isinstance(value, np.ndarray):
            dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
            found[info.name] = value.astype(dtype, copy=False)
    return found
