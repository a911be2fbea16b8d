"""Find the small numbers that keep a root, a logarithm or a division away from zero."""

from collections.abc import Iterable

import onnx

from normfold.graph.dataflow import Dataflow
from normfold.io import protos, tensors
from normfold.ops import table
from normfold.ops.record import Trait

LARGEST = 1e-2  # Trained norms have up to 1e-3. A larger constant is no ε.
_GUARDING = ("Add", "Max", "Clip")
_GUARDED = ("Sqrt", "Pow", "Log", "Div", "Reciprocal", "If", "Loop", "Scan")


def among(flow: Dataflow, indices: Iterable[int]) -> list[float]:
    """The ε of each of these nodes that has one: a norm's own, or a small addend or lower bound."""
    found = []
    for node in (flow.nodes[index] for index in indices):
        if (own := of_norm(node)) is not None:
            found.append(own)
        elif node.op_type in _GUARDING:
            found += (a.f for a in node.attribute if a.name == "min")
            found += filter(None, map(flow.number, node.input[:2]))
    return [number for number in found if 0 < number < LARGEST]


def may_guard(flow: Dataflow, index: int) -> bool:
    """Whether it is a norm, or some op needs a guard before a weight has mixed its signs."""
    node = flow.nodes[index]
    if of_norm(node) is not None:
        return True
    reached = flow.reached(node.output, lambda reader, _: not _mixes_signs(reader, flow))
    return any(_needs_a_guard(flow.maker(name), flow) or name in flow.outputs for name in reached)


def _mixes_signs(node: onnx.NodeProto, flow: Dataflow) -> bool:
    """A bank of filters does not, so the logarithm behind it still needs the ε before it."""
    if Trait.LINEAR not in table.of(node):
        return False
    stored = filter(None, map(flow.stored, node.input[:2]))
    return any((tensors.read(flow.model.tensor(weight)) < 0).any() for weight in stored)


def _needs_a_guard(node: onnx.NodeProto, flow: Dataflow) -> bool:
    is_by_a_constant = node.op_type == "Div" and node.input[1] not in flow.dynamic
    return node.op_type in _GUARDED and not is_by_a_constant


def within(flow: Dataflow) -> list[float]:
    """Of all nodes, also those inside an If, a Loop or a Scan."""
    bodies = (flow.inside(body) for node in flow.nodes for body in protos.subgraphs(node))
    return [*among(flow, range(len(flow.nodes))), *(n for body in bodies for n in within(body))]


def of_norm(node: onnx.NodeProto) -> float | None:
    return next((a.f for a in node.attribute if a.name == "epsilon"), table.of(node).epsilon)
