"""Convert corpus models with onnxruntime's own tools, and break one layer of each result."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16

Feeds = dict[str, np.ndarray]


def float16(source: Path, target: Path, feeds: Feeds) -> None:
    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


def dynamic(source: Path, target: Path, feeds: Feeds) -> None:
    # Without VNNI, a CPU's int8 products saturate unless the weights have 7 bits.
    options = {"per_channel": True, "reduce_range": True, "op_types_to_quantize": ["MatMul"]}
    quantization.quantize_dynamic(source, target, **options)


def four_bit(source: Path, target: Path, feeds: Feeds) -> None:
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def static(source: Path, target: Path, feeds: Feeds, form: str) -> None:
    """Calibrated on the image mirrored and shifted, so not on what it is judged on."""
    changes = (partial(np.flip, axis=-1), partial(np.flip, axis=-2), partial(np.roll, shift=37))
    batches = [{name: change(x).copy() for name, x in feeds.items()} for change in changes]

    class Reader(quantization.CalibrationDataReader):
        get_next = partial(next, iter(batches), None)

    options = {
        "per_channel": True,
        "reduce_range": True,
        "quant_format": quantization.QuantFormat[form],
    }
    quantization.quantize_static(
        source, target, Reader(), activation_type=quantization.QuantType.QUInt8, **options
    )


Converter = Callable[[Path, Path, Feeds], None]
CONVERTERS: dict[str, Converter] = {
    "float16": float16,
    "dynamic int8": dynamic,
    "4-bit": four_bit,
    "QDQ": partial(static, form="QDQ"),
    "QOperator": partial(static, form="QOperator"),
}
PAIRS = [
    ("resnet50_ts11", "QDQ"),
    ("resnet50_ts11", "QOperator"),
    ("resnet50_ts11", "float16"),
    ("mobilenetv2_dynamo_raw", "QDQ"),
    ("convnext_ts13", "QDQ"),
    ("unet_ts17", "QOperator"),
    ("unet_ts17", "float16"),
    ("paddle_rec", "float16"),
    ("distilgpt2_ts14", "float16"),
    ("t5_encoder_ts17", "dynamic int8"),
    ("wav2vec2_ts14", "dynamic int8"),
    ("smollm2_dynamo", "dynamic int8"),
    ("smollm2_dynamo", "4-bit"),
    ("t5_encoder_ts17", "4-bit"),
]


def broken(model: onnx.ModelProto) -> onnx.ModelProto:
    """In the middle layer, a weight's scale × 1.5; in float16, a weight × 1.02."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    stored |= {n.output[0]: n.attribute[0].t for n in model.graph.node if n.op_type == "Constant"}
    at = {"DequantizeLinear": 1, "QLinearConv": 4, "MatMulNBits": 2}
    names = [
        n.input[at[n.op_type]]
        for n in model.graph.node
        if n.op_type in at and _has_weight(n, stored)
    ]
    scales = {n.output[1] for n in model.graph.node if n.op_type == "DynamicQuantizeLinear"}
    names += [n.input[1] for n in model.graph.node if n.op_type == "Mul" and n.input[0] in scales]
    factor = 1.5 if names else 1.02
    linear = (n for n in model.graph.node if n.op_type in ("Conv", "Gemm", "MatMul"))
    names = names or [node.input[1] for node in linear if node.input[1] in stored]
    tensor = stored[names[len(names) // 2]]
    values = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array((values * factor).astype(values.dtype), tensor.name))
    return model


def _has_weight(node: onnx.NodeProto, stored: dict[str, onnx.TensorProto]) -> bool:
    return any(name in stored and len(stored[name].dims) > 1 for name in node.input)
