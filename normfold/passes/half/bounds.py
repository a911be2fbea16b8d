"""What a tensor can reach on any input, as far as the weights tell."""

import math

import onnx

from normfold.graph import nodes
from normfold.passes.half import constants
from normfold.passes.half.ranges import Ranges
from normfold.passes.half.roles import Kind, Role, Roles

_WITHIN_ONE = {"Sigmoid", "HardSigmoid", "Softmax", "Tanh", "Erf", "Sin", "Cos", "LpNormalization"}
_NO_LARGER = {"Gelu", "HardSwish", "Swish", "Mish"}
_GROWING = {"ReduceSum", "ReduceL1", "CumSum", "Resize", "PRelu", "LeakyRelu", "Div"}


def of(roles: Roles, ranges: Ranges) -> dict[str, float]:
    """A norm bounds its result whatever it is given, and the layers behind it carry that on."""
    flow, found = roles.flow, dict[str, float]()

    def stored(name: str) -> onnx.TensorProto | None:
        source = constants.root(name, flow) if name not in flow.dynamic else None
        return source[1] if source and flow.stored(name) is source[1] else None

    def bound(name: str) -> float:
        if not name:
            return 0
        weight = stored(name)
        return found.get(name, math.inf) if weight is None else ranges.of_stored(name, weight).peak

    def terms(name: str) -> int:
        """At most so many products are added for one element."""
        dims = list(weight.dims) if (weight := stored(name)) else []
        return max(dims[:2], default=1) * math.prod(dims[2:])

    for node, role in zip(flow.nodes, roles.all):
        if node.output and node.output[0] in ranges.sizes:
            inputs = [bound(name) for name in node.input] if role.kind is not Kind.FIXED else []
            first = bound(node.input[0]) if node.op_type in _NO_LARGER else math.inf
            count = terms(node.input[1]) if len(node.input) > 1 and role.weights else 1
            is_mean = node.op_type == "MatMul" and _is_softmax(node.input[0], roles)
            result = inputs[1] if is_mean and inputs else _through(node, role, inputs, count, first)
            found.update(dict.fromkeys(node.output, math.inf if math.isnan(result) else result))
    return found


def _is_softmax(name: str, roles: Roles) -> bool:
    flow = roles.flow
    return name in flow.position and flow.nodes[flow.position[name]].op_type == "Softmax"


def _through(
    node: onnx.NodeProto, role: Role, inputs: list[float], terms: int, otherwise: float
) -> float:
    op = node.op_type
    if op in _WITHIN_ONE:
        return 1
    if (
        role.kind is Kind.NORM
        and op not in ("InstanceNormalization", "GroupNormalization")
        and terms > 1
    ):
        return math.sqrt(terms) * inputs[1] + sum(inputs[2:])
    if op == "Mul" and inputs:
        return inputs[0] * inputs[1]
    if role.kind is Kind.LINEAR and op in nodes.LINEAR_OPS and role.data == (0,):
        factors = [abs(a.f) for a in node.attribute if a.name in ("alpha", "beta")]
        return max([1, *factors]) * (inputs[0] * inputs[1] * terms + sum(inputs[2:]))
    if role.kind is not Kind.PASSING or op in _GROWING or op == "MatMul":
        return otherwise
    passed = [inputs[index] for index in (*role.data, *role.weights)]
    return sum(passed) if op in ("Add", "Sub", "Sum") else max(passed)
