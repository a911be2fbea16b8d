"""What each op does with a positive factor on its inputs."""

from dataclasses import dataclass, field
from enum import Enum, auto

import onnx

from normfold.graph import nodes
from normfold.graph.dataflow import Dataflow
from normfold.io import protos
from normfold.passes.half.ranges import Ranges

# f(k·x) = k·f(x), for these inputs; None stands for all.
_PASSING: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(nodes.LAYOUT_OPS | nodes.CASTS, (0,)),
    **dict.fromkeys(("Slice", "Split", "Gather", "GatherND", "GatherElements", "Expand"), (0,)),
    **dict.fromkeys(("Tile", "Trilu", "CumSum", "DepthToSpace", "SpaceToDepth", "Dropout"), (0,)),
    **dict.fromkeys(("Neg", "Abs", "Relu", "LeakyRelu", "PRelu", "Resize", "Upsample"), (0,)),
    **dict.fromkeys(("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"), (0,)),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL1"), (0,)),
    **dict.fromkeys(("Add", "Sub", "Sum", "Mean", "Max", "Min", "Concat", "Clip"), None),
    "Where": (1, 2),
    "TopK": (0,),
    **dict.fromkeys(("ScatterND", "ScatterElements"), (0, 2)),
    "Pad": (0, 2),
}
_NUMBERS_AS_ATTRIBUTES = ("min", "max", "value", "extrapolation_value")
NORMS = nodes.FUSED_NORMS | {"SimplifiedLayerNormalization", "LpNormalization"}
# These add two inputs and a bias, and normalize the sum. For each, the input that holds that bias.
SKIP_NORMS = {"SkipLayerNormalization": 4, "SkipSimplifiedLayerNormalization": 3}
SKIP_SUM = 3  # The output that holds the sum.
# The input that takes a layer's factor, and its bias.
_WEIGHTED = {"Conv": (1, 2), "ConvTranspose": (1, 2), "Gemm": (1, 2), "MatMulNBits": (2, 5)}


class Kind(Enum):
    """`FIXED` ops read and write true values."""

    FIXED = auto()
    PASSING = auto()
    LINEAR = auto()
    NORM = auto()
    SQUARE = auto()
    POWER = auto()  # A root or a reciprocal.
    QUOTIENT = auto()  # An activation over a deviation, in which their factors cancel.


@dataclass
class Role:
    """`data` are the inputs that may come scaled. A layer adds any second one to its result.

    A constant in `weights` is scaled by the output's factor and by the input's, each to a power.
    """

    kind: Kind = Kind.FIXED
    data: tuple[int, ...] = ()
    weights: dict[int, tuple[int, int]] = field(default_factory=dict)
    power: float = 1.0


class Roles:
    """For the nodes of one model's main graph."""

    def __init__(self, ranges: Ranges) -> None:
        self._ranges, model = ranges, ranges.flow.model
        # A weight that is also an input may be replaced by the caller, so it is no constant.
        self.flow = Dataflow(model, (info.name for info in model.proto.graph.input))
        self.all = [self._of(node) for node in self.flow.nodes]

    def _is_constant(self, node: onnx.NodeProto, *indices: int) -> bool:
        """Also true of an input that is absent."""
        return self.flow.dynamic.isdisjoint(node.input[i] for i in indices if i < len(node.input))

    def _of(self, node: onnx.NodeProto) -> Role:
        op, sizes = node.op_type, self._ranges.sizes
        is_known = node.domain in protos.STANDARD_DOMAINS or op in ("MatMulNBits", *SKIP_NORMS)
        if not is_known or not self.flow.dynamic.intersection(node.output):
            return Role()
        if op == "QuantizeLinear" and self._is_constant(node, 1) and node.input[0] in sizes:
            return Role(Kind.LINEAR, (0,), {1: (0, 1)})
        if op == "DynamicQuantizeLinear" and node.input[0] in sizes:
            return Role(Kind.PASSING, (0,))  # Its codes stay, and its step takes the factor.
        if node.output[0] not in sizes and op != "Split":
            return Role()
        if op in _PASSING:
            return self._passing(node)
        statistics = node.output[1 : SKIP_SUM if op in SKIP_NORMS else None]
        has_statistics = any(n in self.flow.readers or n in self.flow.outputs for n in statistics)
        if op in SKIP_NORMS:
            return Role() if has_statistics else self._skip_norm(node)
        if op in NORMS:
            has_gain = len(node.input) > 1 and self._is_constant(node, 1, 2)
            weights = {1: (1, 0), 2: (1, 0)} if has_gain else {}
            return Role() if has_statistics else Role(Kind.NORM, (0,), weights)
        return self._power(node) or self._linear(node) or self._product(node) or Role()

    def _skip_norm(self, node: onnx.NodeProto) -> Role:
        if not self._is_constant(node, 2, 3, 4) or not self.flow.dynamic.issuperset(node.input[:2]):
            return Role()
        return Role(Kind.NORM, (0, 1), {2: (1, 0), 3: (1, 0), SKIP_NORMS[node.op_type]: (0, 1)})

    def _passing(self, node: onnx.NodeProto) -> Role:
        listed = _PASSING[node.op_type] or range(len(node.input))
        given = [i for i in listed if i < len(node.input) and node.input[i]]
        data = tuple(i for i in given if not self._is_constant(node, i))
        has_number = any(a.name in _NUMBERS_AS_ATTRIBUTES and a.f for a in node.attribute)
        multiplies = any(a.name == "reduction" and a.s == b"mul" for a in node.attribute)
        if has_number or multiplies or any(node.input[i] not in self._ranges.sizes for i in data):
            return Role()
        if node.op_type in nodes.CASTS and not data:
            return Role()
        return Role(Kind.PASSING, data, {i: (1, 0) for i in given if i not in data})

    def _power(self, node: onnx.NodeProto) -> Role | None:
        op, first = node.op_type, node.input[0] if node.input else ""
        power = {"Sqrt": 0.5, "Reciprocal": -1.0, "ReduceSumSquare": 2.0}.get(op)
        if op == "Pow":
            power = self.flow.number(node.input[1])
        if op == "ReduceL2":  # Its squares are inside, so it is scaled like them.
            return Role(Kind.SQUARE, (0,))
        if op == "Mul" and node.input[1] == first:
            return Role(Kind.SQUARE, (0, 1), power=2)
        if op == "Div" and self._is_constant(node, 0):
            return Role(Kind.POWER, (1,), power=-1)
        if power not in (2, 0.5, -0.5, -1) or first not in self._ranges.sizes:
            return None
        assert power is not None
        return Role(Kind.SQUARE if power == 2 else Kind.POWER, (0,), power=power)

    def _linear(self, node: onnx.NodeProto) -> Role | None:
        op = node.op_type
        if op in _WEIGHTED and self._is_constant(node, *_WEIGHTED[op]):
            weight, bias = _WEIGHTED[op]
            return Role(Kind.LINEAR, (0,), {weight: (1, -1), bias: (1, 0)})
        if op == "Gemm" and self._is_constant(node, 1) and node.input[0] in self.flow.dynamic:
            return Role(Kind.LINEAR, (0, 2), {1: (1, -1)})
        is_product = op in ("Mul", "MatMul", "Einsum") and len(node.input) == 2
        if is_product and (self._is_constant(node, 0) or self._is_constant(node, 1)):
            weight = int(self._is_constant(node, 1))
            return Role(Kind.LINEAR, (1 - weight,), {weight: (1, -1)})
        if op == "Div" and self._is_constant(node, 1):
            return Role(Kind.LINEAR, (0,), {1: (-1, 1)})
        if (
            op == "BatchNormalization"
            and self._is_constant(node, 1, 2, 3, 4)
            and not node.output[1:]
        ):
            return Role(Kind.LINEAR, (0,), {1: (1, -1), 2: (1, 0), 3: (0, 1)})
        if op == "DequantizeLinear" and self._is_constant(node, 1):
            return Role(Kind.LINEAR, (), {1: (1, 0)})
        return None

    def _product(self, node: onnx.NodeProto) -> Role | None:
        """Of two activations, one passes its factor on: a layer's own result, or the larger."""
        sizes = self._ranges.sizes
        if node.op_type not in ("Mul", "MatMul", "Div") or not sizes.keys() >= {*node.input}:
            return None

        def preference(index: int) -> tuple[bool, float]:
            name = node.input[index]
            maker = (
                self.flow.nodes[self.flow.position[name]] if name in self.flow.position else None
            )
            is_layer = (
                maker is not None and self._linear(maker) is not None and maker.op_type != "Div"
            )
            return is_layer and len(self.flow.readers[name]) == 1, sizes[name].peak

        return Role(Kind.PASSING, (0 if node.op_type == "Div" else max((0, 1), key=preference),))
