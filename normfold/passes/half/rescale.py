"""The pass that scales each region by its power of two. In float32 that changes no bit."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from normfold.graph import nodes
from normfold.graph.recoding import PLAIN, Form, Recoding
from normfold.passes.half import constants, fills, risks
from normfold.passes.half.flow import Flow
from normfold.passes.half.ranges import measured
from normfold.passes.half.regions import Regions, data
from normfold.passes.half.resolution import Resolution
from normfold.passes.half.roles import SKIP_NORMS, SKIP_SUM, Kind, Role
from normfold.passes.jobs import Context, Job, Proposal


class _Ports(NamedTuple):
    """The exponents at which a node reads its inputs, and the one at which it writes."""

    reads: dict[int, int]
    writes: int


def rescale(context: Context) -> Iterator[Job]:
    if context.recipe.precision is None:
        return
    flow, ranges = Flow(context.facts), context.shared(measured)
    found = fills.found(flow, ranges)
    yield from _applied(context, fills.lowering(found))
    filled = fills.reach(found)  # A Softmax needs its true scores.
    # What stays in float32 needs no room.
    wide = Resolution(flow, filled).needed.keys() if context.recipe.converts else set()
    regions = Regions(flow, ranges, filled | wide)
    plan = _Planner(regions, has_wide_squares=context.recipe.converts).plan()
    constants.settle(plan, flow)
    risks.record_scaling(context, regions, plan, found)
    yield from _applied(context, plan)


def _applied(context: Context, plan: Recoding) -> Iterator[Job]:
    ranges = context.shared(measured)
    yield (job := Job(lambda: Proposal([], recoding=plan, inputs=ranges.inputs) if plan else None))
    ranges.follow(plan, job.added)


class _Planner:
    """With `has_wide_squares`, squares stay in float32, and so take what factor comes."""

    def __init__(self, regions: Regions, *, has_wide_squares: bool) -> None:
        self._regions, self._has_wide_squares = regions, has_wide_squares
        self._plan = Recoding()

    def plan(self) -> Recoding:
        for node, role in self._regions.roles.items():
            if role.kind is not Kind.FIXED:
                self._add(node, role, self._ports(node, role))
        return self._plan

    def _ports(self, node: ir.Node, role: Role) -> _Ports:
        regions = self._regions
        region = next((regions.of[value] for value in node.outputs if value in regions.of), None)
        planned = region.exponent if region else 0
        held = (self._plan.held.get(value, PLAIN).exponent for value in data(node, role))
        has = dict(zip(role.data, held))
        if role.kind is Kind.PASSING:
            return _Ports(dict.fromkeys(role.data, planned), planned)
        if role.kind is Kind.NORM and role.data[1:]:
            stream = regions.of[nodes.operand(node)].exponent
            return _Ports(dict.fromkeys(role.data, stream), planned)
        if role.kind is Kind.SQUARE and region is not None:
            root = has[0] if self._has_wide_squares and not planned else int(planned / role.power)
            region.exponent = int(root * role.power)
            return _Ports(dict.fromkeys(role.data, root), region.exponent)
        if role.kind is Kind.POWER and region is not None:
            ((at, exponent),) = has.items()
            exponent -= exponent % 2 if abs(role.power) < 1 else 0
            region.exponent = int(exponent * role.power)
            return _Ports({at: exponent}, region.exponent)
        if role.kind is Kind.QUOTIENT:
            at = regions.divisor(node) or 0
            return _Ports({at: has[at], 1 - at: has[at] if node.op_type == "Div" else -has[at]}, 0)
        return _Ports(has | dict.fromkeys(role.data[1:], planned), planned if role.weights else 0)

    def _add(self, node: ir.Node, role: Role, ports: _Ports) -> None:
        plan, first = self._plan, ports.reads[role.data[0]] if role.data else 0
        written = dict.fromkeys(node.outputs, ports.writes)
        if node.op_type in SKIP_NORMS:
            written |= dict.fromkeys(node.outputs[SKIP_SUM:], first)
        plan.held |= {v: Form(e) for v, e in written.items() if e and v in self._regions.of}
        weights = {
            at: powers.of_output * ports.writes + powers.of_input * first
            for at, powers in role.weights.items()
        }
        plan.wanted |= {(node, at): Form(e) for at, e in (ports.reads | weights).items() if e}
        if role.kind is Kind.NORM and first and node.op_type != "LpNormalization":
            # norm(k·x, k²·ε) == norm(x, ε).
            plan.attributes[node] = {"epsilon": nodes.epsilon(node) * 4.0**first}
