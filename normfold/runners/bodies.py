"""Trace a model's tensors in float32, also those inside the bodies of If, Loop and Scan."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import cycle
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from normfold.errors import RunError
from normfold.graph import nodes
from normfold.graph.dataflow import Dataflow
from normfold.io import protos, tensors
from normfold.options import Feeds
from normfold.providers import HOME
from normfold.runners import half, stepwise
from normfold.runners.runtime import Runtime

_MAX_TRIPS = 64  # Of one Loop or Scan. Its final values are traced whatever their number.

Scope: TypeAlias = tuple[tuple[str, str], ...]
"""The way into a body: for each owner, its first output and the name of the attribute."""
Place: TypeAlias = tuple[Scope, str]
"""A tensor, as two bodies may use one name."""


def places(graph: ir.Graph, scope: Scope = ()) -> Iterator[tuple[Place, ir.Value]]:
    """Where `trace` finds each tensor of a model that is open for editing."""
    made = (value for node in graph for value in node.outputs)
    yield from (((scope, value.name), value) for value in (*graph.inputs, *made) if value.name)
    for node in graph:
        for name, body in node.attributes.items():
            if body.type == ir.AttributeType.GRAPH:
                yield from places(body.value, (*scope, (nodes.place(node), name)))


def trace(
    runtime: Runtime,
    flow: Dataflow,
    batches: Sequence[Feeds],
    is_wanted: Callable[[Place], bool],
    scope: Scope = (),
) -> Iterator[tuple[Place, Any]]:
    """For a model from `half.in_float32`. A body that cannot be run alone gives nothing."""
    owners = [at for at, node in enumerate(flow.nodes) if any(protos.subgraphs(node))]
    needs = {name for at in owners for name in flow.reads[at] if name in flow.dynamic}
    needs |= {name for at in owners for name in flow.nodes[at].input if name in flow.position}
    # A float16 output is traced before it is rounded.
    names = (n for n in (*flow.inputs, *flow.position) if n + half.INNER not in flow.position)
    wanted = {name for name in names if is_wanted((scope, name.removesuffix(half.INNER)))}
    kept: list[Feeds] = [{} for _ in batches]
    steps = stepwise.trace(runtime, HOME, flow, batches[0], wanted | needs, *batches[1:])
    for values, found in zip(cycle(kept), steps):
        values |= {name: found[name] for name in needs & found.keys()}
        for name in wanted & found.keys():
            yield (scope, name.removesuffix(half.INNER)), found[name]
    for owner in (flow.nodes[at] for at in owners):
        place = next(filter(None, owner.output), "").removesuffix(half.INNER)
        for body in (item for item in owner.attribute if item.type == item.GRAPH):
            call, inner = _Call(runtime, flow, owner, body), (*scope, (place, body.name))
            with suppress(RunError):
                if trips := [feeds for values in kept for feeds in call.trips(values)]:
                    yield from trace(runtime, call.inner, trips, is_wanted, inner)


class _Call:
    """How one node runs one of its bodies."""

    def __init__(
        self, runtime: Runtime, flow: Dataflow, owner: onnx.NodeProto, body: onnx.AttributeProto
    ) -> None:
        self._runtime, self._flow, self._owner, self._body = runtime, flow, owner, body
        self.inner = flow.inside(body.g)

    def trips(self, values: Feeds) -> Iterator[Feeds]:
        """The body's inputs on each trip, given what its owner reads."""
        captured = {name: values[name] for name in self.inner.inputs if name in values}
        operands = [self._operand(name, values) for name in self._owner.input]
        if self._owner.op_type == "If":
            if bool(operands[0].item()) == (self._body.name == "then_branch"):
                yield captured
        elif self._owner.op_type == "Loop":
            yield from self._of_loop(captured, *operands)
        elif self._owner.op_type == "Scan":
            yield from self._of_scan(captured, operands)

    def _operand(self, name: str, values: Feeds) -> Any:
        stored = self._flow.initializers.get(name)
        if name in values or stored is None:
            return values.get(name)
        return tensors.read(self._flow.model.tensor(stored))

    def _of_loop(self, captured: Feeds, most: Any, going: Any, *state: Any) -> Iterator[Feeds]:
        has_condition = going is not None
        for trip in range(_MAX_TRIPS if most is None else min(most.item(), _MAX_TRIPS)):
            if has_condition and not going.item():
                return
            feeds = self._feeds(captured, [np.array(trip, np.int64), np.array(True), *state])
            yield feeds
            going, *results = self._run(feeds)
            state = tuple(results[: len(state)])

    def _of_scan(self, captured: Feeds, operands: list[Any]) -> Iterator[Feeds]:
        settings = {a.name: onnx.helper.get_attribute_value(a) for a in self._owner.attribute}
        count = settings["num_scan_inputs"]
        state = operands[:-count]
        axes = settings.get("scan_input_axes", [0] * count)
        backward = settings.get("scan_input_directions", [0] * count)
        scanned = [
            np.moveaxis(array, axis, 0)[:: -1 if is_backward else 1][:_MAX_TRIPS]
            for array, axis, is_backward in zip(operands[-count:], axes, backward)
        ]
        for items in zip(*scanned):
            feeds = self._feeds(captured, [*state, *(np.array(item) for item in items)])
            yield feeds
            state = self._run(feeds)[: len(state)]

    def _feeds(self, captured: Feeds, arguments: list[Any]) -> Feeds:
        return captured | dict(zip((info.name for info in self._body.g.input), arguments))

    def _run(self, feeds: Feeds) -> list[Any]:
        inner = self.inner
        piece = inner.piece(range(len(inner.nodes)), feeds, inner.outputs)
        (results,) = self._runtime.run(piece, HOME, [feeds])
        return [results[info.name] for info in self._body.g.output]
