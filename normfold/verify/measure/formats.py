"""The number formats that some nodes use, and how much each may cost one layer."""

import math
from collections.abc import Iterable, Iterator
from enum import Enum

import onnx
import onnx_ir as ir

from normfold.graph.dataflow import Dataflow
from normfold.io import protos
from normfold.io.stored_model import StoredModel

_MIN_WEIGHT = 16  # Elements, from which an integer constant that is cast to a float is a weight.
_CODES = (ir.DataType.INT8, ir.DataType.UINT8)


class Format(Enum):
    """The least signal-to-noise ratio in dB, the largest error of a gain that rounding makes, and
    one step as a share of a tensor's peak.

    docs/lossy.md has the measurements behind them.
    """

    FLOAT32 = ("float32", 90, 1.0, 1e-5)
    FLOAT16 = ("float16", 50, 1.0, 2**-10)
    INT16 = ("int16", 45, 1.0, 2**-14)
    BFLOAT16 = ("bfloat16", 32, 1.0, 2**-7)
    FLOAT8 = ("float8", 15, 0.08, 2**-3)
    INT8 = ("int8", 14, 0.05, 2**-7)
    INT4 = ("4-bit", 11, 0.12, 2**-3)
    INT2 = ("2-bit", 2, 1.0, 1.0)

    def __init__(self, label: str, least_snr: float, most_gain_error: float, step: float) -> None:
        self.label, self.least_snr, self.most_gain_error = label, least_snr, most_gain_error
        self.step = step


def coarsest(found: Iterable[Format]) -> Format:
    return min(found, key=lambda item: item.least_snr, default=Format.FLOAT32)


def of_model(model: StoredModel) -> set[Format]:
    flow = Dataflow(model, (info.name for info in model.proto.graph.input))
    return set(of_nodes(flow, range(len(flow.nodes))))


def of_nodes(flow: Dataflow, indices: Iterable[int]) -> Iterator[Format]:
    """Those coarser than float32."""
    for node in protos.walk(flow.nodes[index] for index in indices):
        types = [flow.halves[name] for name in (*node.input, *node.output) if name in flow.halves]
        for body in protos.subgraphs(node):
            types += (
                t.data_type
                for t in body.initializer
                if ir.DataType(t.data_type).is_floating_point()
            )
        for dtype in (*types, *_stated_types(node, flow)):
            if (found := _of_type(ir.DataType(dtype))) is not Format.FLOAT32:
                yield found


def is_quantized(node: onnx.NodeProto) -> bool:
    is_fused = (
        node.domain == "com.microsoft"
        and node.op_type.startswith("Q")
        and node.op_type != "QuickGelu"
    )
    words = ("uantize", "QLinear", "Integer", "NBits", "Bnb4")
    return is_fused or any(word in node.op_type for word in words)


def picks_codes(node: onnx.NodeProto, flow: Dataflow) -> bool:
    """Whether it looks rows up in a quantized table."""
    table = flow.initializers.get(node.input[0]) if node.op_type == "Gather" else None
    return table is not None and len(table.dims) > 1 and table.data_type in _CODES


def _stated_types(node: onnx.NodeProto, flow: Dataflow) -> list[int]:
    attributes = {a.name: a.i for a in node.attribute}
    stored = [
        found
        for name in node.input
        if (found := flow.initializers.get(name) or _constant(name, flow))
    ]
    if node.op_type == "Cast":
        target = ir.DataType(attributes["to"])
        weights = [
            t.data_type for t in stored if math.prod(t.dims) >= _MIN_WEIGHT and len(t.dims) > 1
        ]
        codes = [t for t in weights if t != ir.DataType.BOOL and ir.DataType(t).bitwidth <= 8]
        return [target, *codes] if target.is_floating_point() else []
    if picks_codes(node, flow):
        return [stored[0].data_type]
    if not is_quantized(node):
        return []
    if "bits" in attributes or "Bnb4" in node.op_type or "NBits" in node.op_type:
        return [
            {2: ir.DataType.INT2, 8: ir.DataType.INT8}.get(
                attributes.get("bits", 4), ir.DataType.INT4
            )
        ]
    types = [t.data_type for t in stored] + [attributes.get("output_dtype") or ir.DataType.FLOAT]
    codes = [
        t for t in types if t not in (ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.FLOAT16)
    ]
    is_fed_codes = node.op_type == "DequantizeLinear" and node.input[0] in flow.position
    return codes or ([] if is_fed_codes else [ir.DataType.INT8])


def _constant(name: str, flow: Dataflow) -> onnx.TensorProto | None:
    is_constant = name in flow.position and flow.nodes[flow.position[name]].op_type == "Constant"
    return flow.stored(name) if is_constant else None


def _of_type(dtype: ir.DataType) -> Format:
    if dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
        return Format[dtype.name]
    if dtype.is_floating_point() and dtype.bitwidth == 8:
        return Format.FLOAT8
    by_width = {2: Format.INT2, 4: Format.INT4, 6: Format.INT4, 8: Format.INT8, 16: Format.INT16}
    return by_width.get(dtype.bitwidth, Format.FLOAT32)
