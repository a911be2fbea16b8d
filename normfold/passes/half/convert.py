"""The pass that converts to float16: regions grow from the heavy layers over safe nodes."""

from collections.abc import Iterator

import onnx_ir as ir

from normfold.graph import nodes, recoding
from normfold.graph.patch import constant
from normfold.graph.recoding import Form, Recoding
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.passes.half import biases, constants, kept, risks
from normfold.passes.half.causes import Cause
from normfold.passes.half.flow import Flow
from normfold.passes.half.hazards import Hazards, is_narrowed
from normfold.passes.half.origins import Origin, Origins
from normfold.passes.half.ranges import measured
from normfold.passes.half.roles import SKIP_SUM
from normfold.passes.jobs import Context, Job, Proposal

_FLOAT, _HALF = ir.DataType.FLOAT, Form(dtype=ir.DataType.FLOAT16)


def convert(context: Context) -> Iterator[Job]:
    if not (recipe := context.recipe).converts:
        return
    flow, ranges = Flow(context.facts), context.shared(measured)
    hazards = Hazards(flow, ranges, context.target, has_half_ports=recipe.float16_io)
    asked = kept.nodes_of(context)
    causes = {
        node: Cause.ASKED if node in asked else hazards.of_node(node)
        for node in flow.active
        if _computes_in_float32(node, flow)
    }
    ports = _half_ports(flow, hazards, causes) if recipe.float16_io else set()
    safe = {node for node, cause in causes.items() if not cause}
    plan = _Growth(flow, hazards.resolution.origins, safe, ports).plan()
    biases.round_with_weights(plan, flow, ranges)
    risks.record_conversion(context, flow, ranges, causes, plan)
    yield Job(lambda: Proposal([], recoding=plan) if plan else None)


def _computes_in_float32(node: ir.Node, flow: Flow) -> bool:
    ports = (*nodes.data_operands(node), *node.outputs)
    return _FLOAT in map(flow.facts.dtype, ports) and not any(nodes.bodies(node))


def _half_ports(flow: Flow, hazards: Hazards, causes: dict[ir.Node, Cause | None]) -> set[ir.Value]:
    """The model's float inputs and outputs, but for ids, positions and what float16 cannot hold."""
    needed, origins = hazards.resolution.needed, hazards.resolution.origins
    inputs, outputs = set(flow.main.inputs), set(flow.main.outputs)
    read = (v for node, cause in causes.items() if cause is Cause.RANGE for v in flow.floats(node))
    given = inputs - outputs - needed.keys() - flow.behind(read, origins.inputs)
    computed = (
        value for value in outputs & flow.dynamic - inputs if origins[value] is not Origin.RAW
    )
    results = (value for value in computed if needed.get(value) in (None, Cause.FAINT))
    floats = (value for value in (*given, *results) if flow.facts.dtype(value) == _FLOAT)
    return {value for value in floats if not value.is_initializer() and not hazards.of_value(value)}


class _Growth:
    """Decides which of the `safe` nodes are narrowed. The `ports` are float16 in any case."""

    def __init__(
        self, flow: Flow, origins: Origins, safe: set[ir.Node], ports: set[ir.Value]
    ) -> None:
        self._flow, self._safe, self._plan = flow, safe, Recoding()
        main = flow.main
        self._plan.held |= {value: _HALF for value in main.inputs if value in ports}
        self._plan.wanted |= {(main, i): _HALF for i, v in enumerate(main.outputs) if v in ports}
        ends = (node for node in safe if flow.is_layer(node) or origins.is_of_a_stream(node))
        read = (value for node in ends for value in nodes.data_operands(node))
        # What is on the way to a heavy layer, or inside a residual block.
        self._leading = flow.behind([*read, *ports], flow.dynamic)
        self._narrowed: set[ir.Node] = set()

    def plan(self) -> Recoding:
        flow = self._flow
        for node in flow.active:
            if nodes.op(node) == "If":
                self._join_branches(node)
            elif node in self._safe and self._grows_into(node):
                self._narrow(node)
        for node in reversed(flow.active):
            if node in self._safe and node not in self._narrowed and self._may_round_first(node):
                self._narrow(node)
        constants.settle(self._plan, flow)
        self._free_casts_of_their_models()
        return self._plan

    def _grows_into(self, node: ir.Node) -> bool:
        flow, leads = self._flow, not self._leading.isdisjoint(node.outputs)
        if flow.is_layer(node) or (flow.is_lookup(node) and (leads or self._embeds(node))):
            return True
        are_half = [value in self._plan.held for value in flow.floats(node)]
        return any(are_half) and (leads or (all(are_half) and self._ends_a_block(node)))

    def _embeds(self, lookup: ir.Node) -> bool:
        """Whether the caller's ids pick its rows. Those that a result picks may be anchors."""
        flow = self._flow
        return not any(map(flow.is_float, flow.behind([nodes.operand(lookup, 1)], flow.dynamic)))

    def _ends_a_block(self, node: ir.Node) -> bool:
        """Behind the last layer, whatever gives its results their units stays in float32."""
        flow, record = self._flow, table.of(node)
        makers = filter(None, (value.producer() for value in flow.floats(node)))
        biases = {flow.bias(maker) for maker in makers if flow.is_layer(maker)}
        numbers = {v for v in nodes.data_operands(node) if flow.is_float(v)} - flow.dynamic
        return Trait.NORM in record or (bool(record.scaled) and numbers <= biases)

    def _may_round_first(self, node: ir.Node) -> bool:
        """Whether it only moves numbers that are then rounded. Many such nodes share one Cast."""
        flow = self._flow
        moves = Trait.MOVES | Trait.CAST in table.of(node) or node.op_type == "ConstantOfShape"
        wishes = {self._plan.wanted.get(p) for v in node.outputs for p in recoding.ports(v)}
        return moves and wishes == {_HALF} and len(flow.floats(node)) < 2

    def _narrow(self, node: ir.Node) -> None:
        flow = self._flow
        self._narrowed.add(node)
        read = (index for index in range(len(node.inputs)) if is_narrowed(node, index, flow))
        for index in read:
            # A Cast from float32 narrows by itself.
            if nodes.op(node) != "Cast" or node.inputs[index] in self._plan.held:
                self._plan.wanted[node, index] = _HALF
        is_norm = Trait.NORM in table.of(node)  # Its statistics are float32 in any case.
        for value in node.outputs[::SKIP_SUM] if is_norm else node.outputs:
            if flow.facts.dtype(value) == _FLOAT:
                constants.hold(self._plan, value, _HALF)

    def _join_branches(self, fork: ir.Node) -> None:
        for index, value in enumerate(fork.outputs):
            if all(source in self._plan.held for source in self._flow.sources(value)):
                self._plan.held[value] = _HALF
                self._plan.wanted |= {(body, index): _HALF for body in nodes.bodies(fork)}

    def _free_casts_of_their_models(self) -> None:
        """A CastLike gets a tensor of its own to take its type from."""
        plan = self._plan
        for node in (node for node in self._flow.nodes if nodes.op(node) == "CastLike"):
            result, model = node.outputs[0], nodes.operand(node, 1)
            if (result in plan.held) != (model in plan.held):
                dtype = ir.DataType.FLOAT16 if result in plan.held else _FLOAT
                plan.copies[node, 1] = constant(0, dtype)
