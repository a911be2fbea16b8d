"""The number formats that some nodes use, and how much each may cost a layer or an output."""

import math
from collections import defaultdict
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

import onnx
import onnx_ir as ir

from normfold.graph.codes import picks_codes
from normfold.graph.dataflow import Dataflow
from normfold.graph.halves import half_types, has_halves
from normfold.io import protos, tensors
from normfold.io.stored_model import StoredModel
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.verify import limits

_BIT = 6  # dB.
_PIECE_LIMITS: dict[int, float] = {  # From the finest type to the coarsest.
    ir.DataType.DOUBLE: limits.FLOAT64_ERROR,
    ir.DataType.FLOAT: limits.FLOAT32_ERROR,
    ir.DataType.FLOAT16: limits.FLOAT16_ERROR,
    ir.DataType.BFLOAT16: limits.FLOAT16_ERROR * 2**3,
}


class Format(Enum):
    """The least ratio in dB, the most that a gain may be off, and a step as a share of the peak."""

    FLOAT32 = ("float32", -20 * math.log10(limits.FLOAT32_ERROR), math.inf, limits.FLOAT32_ERROR)
    FLOAT16 = ("float16", limits.FLOAT16_DB, math.inf, 2**-10)
    INT16 = ("int16", limits.INT16_DB, math.inf, 2**-14)
    BFLOAT16 = ("bfloat16", limits.FLOAT16_DB - 3 * _BIT, math.inf, 2**-7)
    FLOAT8 = ("float8", limits.FLOAT8_DB, limits.FLOAT8_GAIN, 2**-3)
    INT8 = ("int8", limits.INT8_DB, limits.INT8_GAIN, 2**-7)
    INT4 = ("4-bit", limits.INT4_DB, limits.INT4_GAIN, 2**-3)
    INT2 = ("2-bit", limits.INT2_DB, limits.INT4_GAIN, 1.0)

    def __init__(self, label: str, least_snr: float, most_gain_error: float, step: float) -> None:
        self.label, self.least_snr, self.most_gain_error = label, least_snr, most_gain_error
        self.step = step


class Precision(NamedTuple):
    """The coarsest rounding of the activations behind an output. The smaller of two is finer."""

    is_quantized: bool
    limit: float  # Of one layer's error.
    epsilon: float

    @property
    def is_coarse(self) -> bool:
        return self.is_quantized or self.limit > limits.FLOAT32_ERROR


def by_output(flow: Dataflow) -> dict[str, Precision]:
    made: dict[int, list[str]] = defaultdict(list)
    for name in flow.dynamic & flow.halves.keys():
        made[flow.halves[name]].append(name)
    quantized: list[str] = []
    for node in (node for node in flow.nodes if not flow.dynamic.isdisjoint(node.output)):
        for body in protos.subgraphs(node):
            for dtype in set(half_types(body, flow.model.opset, flow.halves).values()):
                made[dtype] += node.output
        quantized += node.output if any(map(protos.is_quantizer, protos.walk([node]))) else ()
    types = dict.fromkeys(flow.outputs, _usual_type(flow.model.proto))
    for dtype in _PIECE_LIMITS:
        types |= dict.fromkeys(flow.outputs.keys() & flow.reached(made[dtype]), dtype)
    behind_codes = set(flow.reached(quantized))
    steps = {dtype: float(tensors.limits(ir.DataType(dtype)).eps) for dtype in _PIECE_LIMITS}
    return {n: Precision(n in behind_codes, _PIECE_LIMITS[t], steps[t]) for n, t in types.items()}


def limit(model: StoredModel) -> float:
    """The error that the coarsest float type on the way to any output explains in one layer."""
    fed = (info.name for info in model.proto.graph.input)
    found = by_output(Dataflow(model, fed)).values() if has_halves(model.proto) else ()
    return max((item.limit for item in found), default=_PIECE_LIMITS[_usual_type(model.proto)])


def _usual_type(model: onnx.ModelProto) -> int:
    """float64 only if nothing passes through float32."""
    used = {info.type.tensor_type.elem_type for info in (*model.graph.input, *model.graph.output)}
    casts = (node for node in protos.all_nodes(model) if node.op_type == "Cast")
    used.update(a.i for node in casts for a in node.attribute if a.name == "to")
    is_double = ir.DataType.DOUBLE in used and ir.DataType.FLOAT not in used
    return ir.DataType.DOUBLE if is_double else ir.DataType.FLOAT


def coarsest(found: Iterable[Format]) -> Format:
    return min(found, key=lambda item: item.least_snr, default=Format.FLOAT32)


def of_node(outer: onnx.NodeProto, flow: Dataflow) -> set[Format]:
    """Those coarser than float32, also in its bodies."""
    types = set[int]()
    for node in protos.walk([outer]):
        types.update(flow.halves.get(name, 0) for name in (*node.input, *node.output))
        inner = (tensor.data_type for body in protos.subgraphs(node) for tensor in body.initializer)
        types.update(dtype for dtype in inner if ir.DataType(dtype).is_floating_point())
        types.update(_stated_types(node, flow))
    return set(map(of_type, types - {0})) - {Format.FLOAT32}


def _stated_types(node: onnx.NodeProto, flow: Dataflow) -> list[int]:
    if node.op_type not in ("Cast", "Gather") and Trait.QUANTIZED not in table.of(node):
        return []
    attributes = {a.name: a.i for a in node.attribute}
    constants = (name for name in node.input if flow.maker(name).op_type in ("", "Constant"))
    stored = list(filter(None, map(flow.stored, constants)))
    if node.op_type == "Gather":
        return [stored[0].data_type] if picks_codes(node, flow) else []
    if node.op_type == "Cast":
        target = ir.DataType(attributes["to"])
        weights = [t for t in stored if math.prod(t.dims) >= limits.MANY_NUMBERS and t.dims[1:]]
        types = (ir.DataType(weight.data_type) for weight in weights)
        codes = [dtype for dtype in types if dtype != ir.DataType.BOOL and dtype.bitwidth <= 8]
        return [target, *codes] if target.is_floating_point() else []
    if bits := attributes.get("bits", table.of(node).bits):
        return [{2: ir.DataType.INT2, 8: ir.DataType.INT8}.get(bits, ir.DataType.INT4)]
    stated = [t.data_type for t in stored] + [attributes.get("output_dtype") or ir.DataType.FLOAT]
    plain = (ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.FLOAT16)
    is_fed_codes = node.op_type == "DequantizeLinear" and node.input[0] in flow.position
    return [t for t in stated if t not in plain] or ([] if is_fed_codes else [ir.DataType.INT8])


def of_type(number: int) -> Format:
    dtype = ir.DataType(number)
    if dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
        return Format[dtype.name]
    if dtype.is_floating_point() and dtype.bitwidth == 8:
        return Format.FLOAT8
    by_width = {2: Format.INT2, 4: Format.INT4, 6: Format.INT4, 8: Format.INT8, 16: Format.INT16}
    return by_width.get(dtype.bitwidth, Format.FLOAT32)
