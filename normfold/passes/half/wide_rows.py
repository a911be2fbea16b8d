"""A norm in primitives whose rows differ so much in size that no one factor fits all their squares.

Each row is divided by its own largest element m first: norm(x, ε) == norm(x/m, ε/m²).
"""

import math
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx.helper import make_node

from normfold.graph import nodes
from normfold.graph.dataflow import Dataflow
from normfold.io import protos
from normfold.io.stored_model import StoredModel
from normfold.passes.half.ranges import Ranges
from normfold.passes.half.roles import Kind, Roles

_WIDEST = 2.0**30  # The largest square is brought to 2^12, and below 2^-18 few bits are left.
_MAX_POWERS = 2  # A root and a reciprocal.


class _Norm(NamedTuple):
    """The indices of the nodes that compute x / √(mean(x²) + ε)."""

    square: int
    mean: int
    shift: int
    quotient: int
    epsilon: float


def evened(roles: Roles, ranges: Ranges) -> tuple[StoredModel, list[str]]:
    """The model, and the squares that were changed in it."""
    flow = roles.flow
    found = (_norm(at, roles) for at, role in enumerate(roles.all) if role.kind is Kind.SQUARE)
    norms = [norm for norm in found if norm is not None and _is_too_wide(norm, flow, ranges)]
    if not norms:
        return flow.model, []
    result = StoredModel(
        protos.copied(flow.model.proto), dict(flow.model.weights), flow.model.origin
    )
    graph = result.proto.graph
    # Each square moves to just before its mean, whose axes may not be made any earlier.
    added = {norm.mean: _rewire(norm, result, ranges) for norm in norms}
    moved = {norm.square for norm in norms}
    kept = (item for item in enumerate(graph.node) if item[0] not in moved)
    written = [protos.copied(new) for at, node in kept for new in (*added.get(at, ()), node)]
    del graph.node[:]
    graph.node.extend(written)
    protos.drop_unread_constants(graph)
    return result, [flow.nodes[norm.square].output[0] for norm in norms]


def _is_too_wide(norm: _Norm, flow: Dataflow, ranges: Ranges) -> bool:
    squares, moments = (ranges.sizes[flow.nodes[at].output[0]] for at in (norm.square, norm.shift))
    return squares.peak > _WIDEST * moments.least


def _norm(square: int, roles: Roles) -> _Norm | None:
    flow = roles.flow
    chain = [square]
    while len(chain) < 4 + _MAX_POWERS and (reader := _sole_reader(chain[-1], flow)) is not None:
        chain.append(reader)
        if len(chain) > 3 and roles.all[reader].kind is not Kind.POWER:
            break
    if len(chain) < 5 or roles.all[square].power != 2:
        return None
    _, mean, shift, *_, last = (flow.nodes[at] for at in chain)
    if (mean.op_type, shift.op_type) != ("ReduceMean", "Add") or last.op_type not in ("Mul", "Div"):
        return None
    keeps_axes = all(a.i for a in mean.attribute if a.name == "keepdims")
    epsilon = roles.flow.number(shift.input[shift.input[0] == mean.output[0]]) or 0
    at = int(last.input[0] == flow.nodes[chain[-2]].output[0])
    power = math.prod(roles.all[index].power for index in chain[3:-1])
    divides = (power, at) == (0.5, 0) if last.op_type == "Div" else power == -0.5
    is_of_x = _origin(last.input[at], flow) == _origin(flow.nodes[square].input[0], flow)
    if keeps_axes and epsilon > 0 and divides and is_of_x:
        return _Norm(square, chain[1], chain[2], chain[-1], epsilon)
    return None


def _sole_reader(index: int, flow: Dataflow) -> int | None:
    name = flow.nodes[index].output[0]
    readers = flow.readers.get(name, [])
    return readers[0] if len(readers) == 1 and name not in flow.outputs else None


def _origin(name: str, flow: Dataflow) -> str:
    """Exporters write a Cast to float32 for each use."""
    maker = flow.nodes[flow.position[name]] if name in flow.position else None
    is_widening = maker is not None and maker.op_type in nodes.CASTS and name not in flow.halves
    return _origin(maker.input[0], flow) if maker and is_widening else name


def _rewire(norm: _Norm, model: StoredModel, ranges: Ranges) -> list[onnx.NodeProto]:
    """Change the norm's own nodes, and return those that must come just before its mean."""
    square, mean, shift, quotient = (model.proto.graph.node[at] for at in norm[:4])
    x, stem = square.input[0], square.output[0]
    root, size, peak, scale, unit, share, epsilon = (
        f"{stem}/{part}" for part in ("root", "size", "peak", "scale", "unit", "share", "epsilon")
    )
    dtype = ir.DataType(ranges.types[x]).numpy()
    model.add_initializer(root, ir.Tensor(np.array(math.sqrt(norm.epsilon), dtype)))
    largest = make_node("ReduceMax", [size, *mean.input[1:]], [peak])
    largest.attribute.extend(mean.attribute)
    added = [
        make_node("Abs", [x], [size]),
        largest,
        make_node("Max", [peak, root], [scale]),
        make_node("Div", [x, scale], [unit]),
        make_node("Div", [root, scale], [share]),
        make_node("Mul", [share, share], [epsilon]),
    ]
    square.input[:] = [unit if name == x else name for name in square.input]
    shift.input[:] = [mean.output[0], epsilon]
    at = int(_origin(quotient.input[0], ranges.flow) != _origin(x, ranges.flow))
    quotient.input[at] = unit
    return [*added, square]
