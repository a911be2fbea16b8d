"""What each op does with a positive factor on its inputs."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import onnx_ir as ir

from normfold.graph import nodes
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.passes.half.flow import Flow
from normfold.passes.half.ranges import Ranges

_NUMBERS_AS_ATTRIBUTES = ("min", "max", "value", "extrapolation_value")
# These add two inputs and a bias, and normalize the sum. For each, the input that holds that bias.
SKIP_NORMS = {"SkipLayerNormalization": 4, "SkipSimplifiedLayerNormalization": 3}
SKIP_SUM = 3  # The output that holds the sum.


class Kind(Enum):
    """`FIXED` ops read and write true values."""

    FIXED = auto()
    PASSING = auto()
    LINEAR = auto()
    NORM = auto()
    SQUARE = auto()
    POWER = auto()  # A root or a reciprocal.
    QUOTIENT = auto()  # An activation over a deviation, in which their factors cancel.


class Powers(NamedTuple):
    """A constant is scaled by the factors of its node's output and input, each to a power."""

    of_output: int
    of_input: int


_FACTOR, _DIVISOR = Powers(1, -1), Powers(-1, 1)
_LIKE_OUTPUT, _LIKE_INPUT = Powers(1, 0), Powers(0, 1)


@dataclass
class Role:
    """`data` are the inputs that may come scaled. A layer adds any second one to its result."""

    kind: Kind = Kind.FIXED
    data: tuple[int, ...] = ()
    weights: dict[int, Powers] = field(default_factory=dict)
    power: float = 1.0


def roles_of(flow: Flow, ranges: Ranges) -> dict[ir.Node, Role]:
    """Of the nodes that compute on activations, in order."""
    return {node: _role(node, flow, ranges) for node in flow.active}


def _role(node: ir.Node, flow: Flow, ranges: Ranges) -> Role:
    kind, record = nodes.op(node), table.of(node)
    floats = [*flow.floats(node), *(v for v in node.outputs if v.name and flow.is_float(v))]
    is_typed = all(map(flow.facts.dtype, (*nodes.data_operands(node), node.outputs[0])))
    if not is_typed or not all(value in ranges for value in floats):
        return Role()
    if kind == "QuantizeLinear" and flow.is_fixed(node, 1) and flow.floats(node):
        return Role(Kind.LINEAR, (0,), {1: _LIKE_INPUT})
    if kind == "DynamicQuantizeLinear":
        return Role(Kind.PASSING, (0,))  # Its codes stay, and its step takes the factor.
    if not flow.is_float(node.outputs[0]):
        return Role()
    if record.scaled:
        return _passing(node, flow)
    if kind == "LpNormalization" or Trait.NORM in record:
        return _norm(node, flow)
    return _power(node, flow) or _linear(node, flow) or _product(node, flow, ranges) or Role()


def _passing(node: ir.Node, flow: Flow) -> Role:
    scaled = table.of(node).scaled
    given = [i for i, value in enumerate(node.inputs) if value is not None and i in scaled]
    data = tuple(index for index in given if not flow.is_fixed(node, index))
    has_number = any(nodes.attribute(node, name) for name in _NUMBERS_AS_ATTRIBUTES)
    multiplies = nodes.attribute(node, "reduction") == "mul"
    if has_number or multiplies or not all(flow.is_float(node.inputs[i]) for i in given):
        return Role()
    return Role(Kind.PASSING, data, {index: _LIKE_OUTPUT for index in given if index not in data})


def _norm(node: ir.Node, flow: Flow) -> Role:
    is_skip, affine = node.op_type in SKIP_NORMS, table.of(node).weights or ()
    statistics = node.outputs[1 : SKIP_SUM if is_skip else None]
    if any(map(nodes.is_used, statistics)) or not (is_skip or nodes.op(node)):
        return Role()
    weights = dict.fromkeys(affine if flow.is_fixed(node, *affine) else (), _LIKE_OUTPUT)
    if not is_skip:
        return Role(Kind.NORM, (0,), weights)
    if not flow.is_fixed(node, 2, 3, 4) or flow.is_fixed(node, 0) or flow.is_fixed(node, 1):
        return Role()
    return Role(Kind.NORM, (0, 1), weights | {SKIP_NORMS[node.op_type]: _LIKE_INPUT})


def _power(node: ir.Node, flow: Flow) -> Role | None:
    if nodes.op(node) == "ReduceL2":  # Its squares are inside, so it is scaled like them.
        return Role(Kind.SQUARE, (0,))
    power = flow.power(node)
    if power is None or power not in (2, 0.5, -0.5, -1):
        return None
    data = {"Mul": (0, 1), "Div": (1,)}.get(node.op_type, (0,))
    return Role(Kind.SQUARE if power == 2 else Kind.POWER, data, power=power)


def _linear(node: ir.Node, flow: Flow) -> Role | None:
    kind, weights = nodes.op(node), table.of(node).weights
    if weights and Trait.LINEAR in table.of(node) and flow.is_fixed(node, *weights):
        return Role(Kind.LINEAR, (0,), {weights[0]: _FACTOR, weights[1]: _LIKE_OUTPUT})
    if kind == "Gemm" and flow.is_fixed(node, 1) and not flow.is_fixed(node, 0):
        return Role(Kind.LINEAR, (0, 2), {1: _FACTOR})
    if kind in ("Mul", "MatMul", "Einsum") and len(node.inputs) == 2:
        for weight, data in ((1, 0), (0, 1)):
            if flow.is_fixed(node, weight):
                return Role(Kind.LINEAR, (data,), {weight: _FACTOR})
    if kind == "Div" and flow.is_fixed(node, 1):
        return Role(Kind.LINEAR, (0,), {1: _DIVISOR})
    if kind == "BatchNormalization" and flow.is_fixed(node, 1, 2, 3, 4) and not node.outputs[1:]:
        return Role(Kind.LINEAR, (0,), {1: _FACTOR, 2: _LIKE_OUTPUT, 3: _LIKE_INPUT})
    if kind == "DequantizeLinear" and flow.is_fixed(node, 1):
        return Role(Kind.LINEAR, (), {1: _LIKE_OUTPUT})
    return None


def _product(node: ir.Node, flow: Flow, ranges: Ranges) -> Role | None:
    """Of two activations, one passes its factor on: a layer's own result, or the larger."""
    if nodes.op(node) not in ("Mul", "MatMul", "Div"):
        return None

    def preference(index: int) -> tuple[bool, float]:
        value = nodes.operand(node, index)
        maker = value.producer()
        is_layer = maker is not None and maker.op_type != "Div" and bool(_linear(maker, flow))
        return is_layer and nodes.sole_reader(value) is node, ranges[value].peak

    return Role(Kind.PASSING, (0 if node.op_type == "Div" else max((0, 1), key=preference),))
