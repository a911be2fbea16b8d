"""How large each float tensor gets, by running the model in float32."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir

from normfold.errors import InputError, RunError
from normfold.graph import nodes
from normfold.graph.dataflow import Dataflow, flattened
from normfold.graph.editable_model import EditableModel
from normfold.graph.recoding import Recoding
from normfold.inputs import files, special_ids, state
from normfold.inputs.samples import made_up
from normfold.inputs.sizes import Implied
from normfold.io import protos, tensors
from normfold.io.stored_model import StoredModel
from normfold.io.tensors import MASKED, Array, Tensor
from normfold.options import Feeds
from normfold.passes.half import constants
from normfold.passes.half.flow import Flow
from normfold.passes.jobs import Context
from normfold.providers import HOME
from normfold.runners import bodies, half
from normfold.runners.model import StreamingRunner
from normfold.runners.runtime import Runtime

_MADE_UP = 3  # Samples; the last has negative numbers.


@dataclass
class Size:
    """Of the finite values: the largest magnitude, that without fills, the least value and RMS."""

    peak: float = 0.0
    unfilled: float = 0.0
    least: float = math.inf
    rms: float = math.inf
    is_binary: bool = True
    is_finite: bool = True

    def include(self, array: Array) -> float:
        """Returns the sum of its squares."""
        values = array.astype(np.float32) if array.itemsize < 4 else array
        if not values.size:
            return 0
        low, high = float(values.min()), float(values.max())
        if not (math.isfinite(low) and math.isfinite(high)):
            self.is_finite = False
            return self.include(values[np.isfinite(values)])
        self.peak, self.least = max(self.peak, high, -low), min(self.least, low)
        self.is_binary = self.is_binary and low >= 0 and high <= 1 and not (values % 1).any()
        least = low if low > -MASKED else float(values.min(where=values > -MASKED, initial=0))
        self.unfilled = max(self.unfilled, high, -least)
        flat = values.reshape(-1)
        energy = float(np.einsum("i,i", flat, flat, dtype=np.float64))
        self.rms = min(self.rms, math.sqrt(energy / values.size) or math.inf)
        return energy

    def times(self, factor: float) -> "Size":
        return replace(
            self,
            peak=self.peak * factor,
            unfilled=self.unfilled * factor,
            least=self.least * factor,
            rms=self.rms * factor,
            is_binary=False,
        )


def measured(context: Context) -> "Ranges":
    return Ranges(context.model, context.runtime)


class Ranges:
    """The sizes of a model's tensors. A body that no input reaches has none."""

    def __init__(self, model: EditableModel, runtime: Runtime) -> None:
        self._facts, self._runtime = model.facts, runtime
        self._sizes: dict[ir.Value, Size] = {}
        self.inputs: list[Feeds] = []  # For each way through the Ifs, one that the model takes.
        self.is_given, self._has_special_ids = runtime.settings.inputs is not None, False
        runtime.settings.progress("Measuring ranges", 0, 1)
        flow = Flow(model.facts)
        self._places = {
            place: value for place, value in bodies.places(flow.main) if _needs_a_run(value, flow)
        }
        implied, errors = Implied.of(model.facts), []
        whole = half.in_float32(model.snapshot(as_declared=True))
        # The steps of a merged decoder take both branches, and one needs what the other makes.
        self._switches = state.of(whole.proto, runtime.settings.state).switches
        variants = [whole] if self._switches else list(_with_each_branch(whole))
        for variant in variants:
            try:
                self._measure_all(StreamingRunner(runtime, HOME, variant), implied)
            except RunError as error:
                errors.append(error)
        if len(errors) == len(variants):
            raise Unmeasured(errors[0])

    @property
    def basis(self) -> str:
        usual = "your inputs" if self.is_given else "made-up inputs"
        advice = "" if self.is_given else "; real --inputs may drive them higher"
        special = " and the special ids" if self._has_special_ids else ""
        return f"The peaks are from {usual}{special}{advice}."

    def get(self, value: ir.Value) -> Size | None:
        """Of a constant that is made from a stored tensor, that tensor's size."""
        while value not in self._sizes:
            node = value.producer()
            if (tensor := constants.held_by(value)) is not None:
                if tensor.dtype not in tensors.FLOAT_TYPES:
                    return None
                self._sizes[value] = _of_stored(tensor)
            elif node is not None and _repeats_its_input(node, self._facts.is_constant(value)):
                value = nodes.operand(node)
            else:
                return None
        return self._sizes[value]

    def __getitem__(self, value: ir.Value) -> Size:
        size = self.get(value)
        assert size is not None
        return size

    def __contains__(self, value: ir.Value) -> bool:
        return self.get(value) is not None

    def follow(self, applied: Recoding, bridges: list[ir.Node]) -> None:
        """Go on with a model that has been scaled, without another run."""
        for value, form in applied.changed().items():
            if value in self._sizes:
                self._sizes[value] = self._sizes[value].times(2.0**form.exponent)
        for value in applied.tensors:
            self._sizes.pop(value, None)
        for node in bridges:
            if (size := self.get(nodes.operand(node))) is not None:
                self._sizes[node.outputs[0]] = size.times(self[nodes.operand(node, 1)].peak)

    def _measure_all(self, runner: StreamingRunner, implied: Implied) -> None:
        settings, taken = self._runtime.settings, []
        if settings.inputs is not None:
            given = files.batches(settings.inputs, runner.model.proto)
            taken = [feeds for feeds in given if self._takes(runner.model, [feeds])]
        if not taken:  # The user's inputs may all be for the other branch.
            self.is_given = False
        if not taken or (self._switches and len(self._by_branch(taken)) < 2):
            more = made_up(runner, implied, _MADE_UP).feeds
            self._measure(runner.model, more)
            taken += more
        ways = self._by_branch(taken) if self._switches else [taken[len(self.inputs) % len(taken)]]
        self.inputs += ways
        flow = Dataflow(flattened(runner.model), taken[0])
        special = list(special_ids.variations(taken[:2][-1], flow, settings.seed))
        # One id that the model refuses must not hide the others.
        for attempt in ([special], [[feeds] for feeds in special]) if special else ():
            if sum(self._takes(runner.model, batches) for batches in attempt):
                self._has_special_ids = True
                break

    def _by_branch(self, batches: list[Feeds]) -> list[Feeds]:
        """One for each branch of a merged decoder that they take."""
        ways = {tuple(bool(own[name].all()) for name in self._switches): own for own in batches}
        return list(ways.values())

    def _takes(self, model: StoredModel, batches: list[Feeds]) -> bool:
        with suppress(RunError):
            self._measure(model, batches)
            return True
        return False

    def _measure(self, model: StoredModel, batches: list[Feeds]) -> None:
        flow = Dataflow(model, batches[0])
        for place, array in bodies.trace(self._runtime, flow, batches, self._places.__contains__):
            if tensors.is_float(array):
                self._sizes.setdefault(self._places[place], Size()).include(array)


class Unmeasured(InputError):
    """The model runs on none of the inputs."""

    def __init__(self, cause: RunError) -> None:
        super().__init__(
            f"--precision must run the model to see its ranges, and {cause}; "
            "try --inputs or --shape"
        )
        self.cause = cause


def _needs_a_run(value: ir.Value, flow: Flow) -> bool:
    node = value.producer()
    if not flow.is_float(value) or (node is None and value not in flow.dynamic):
        return False
    if node is None or constants.held_by(value) is not None:
        return node is None
    is_constant = flow.facts.is_constant(value)
    return not (_repeats_its_input(node, is_constant) and flow.is_float(node.inputs[0]))


def _repeats_its_input(node: ir.Node, is_constant: bool) -> bool:
    """Whether its input's size will do for its result. Of a weight, so will that of the whole."""
    return nodes.op(node) in nodes.LAYOUT_OPS or (is_constant and constants.carried(node) == 0)


def _of_stored(tensor: Tensor) -> Size:
    """A weight is read piece by piece; its `rms` is over all of it."""
    size = Size()
    if tensor.nbytes < tensors.LARGE_BYTES:
        size.include(tensors.read(tensor))
        return size
    read = tensors.exact_pieces if isinstance(tensor, tensors.ScaledTensor) else tensors.pieces
    energy = sum(size.include(piece) for _, piece in read(tensor))
    size.rms = math.sqrt(energy / tensor.size) or math.inf
    return size


def _with_each_branch(model: StoredModel) -> Iterator[StoredModel]:
    """With all Ifs that have layers forced one way, then the other, as inputs may never do."""
    graph = model.proto.graph
    forks = [at for at, n in enumerate(graph.node) if n.op_type == "If" and protos.has_weights(n)]
    if len({graph.node[at].input[0] for at in forks}) != 1:
        yield model
    for choice in (True, False) if forks else ():
        forced = StoredModel(protos.copied(model.proto), model.weights)
        forced.proto.graph.initializer.append(
            onnx.numpy_helper.from_array(np.array(choice), name := "normfold/branch")
        )
        for at in forks:
            forced.proto.graph.node[at].input[0] = name
        yield forced
