"""How much of each corpus model --precision float16 converts, and what it keeps of the output."""

import argparse
import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
import onnx

import normfold
from models.corpus.catalog import MODELS, built, inputs_of
from tests.cases.lowering import F16, F32, first_output, lowered, session, snr
from tools.float16_study import plainly_converted
from tools.tables import print_table

HEADER = ("Model", "Weights", "Work", "Added Casts", "dB", "onnxruntime's converter")
_UNFIT = ("train", "fp16", "int8")  # Their outputs are random, or they are converted already.


def weight_bytes(model: onnx.ModelProto) -> Counter[int]:
    """By type, as they were in float32."""
    held = (a.t for node in model.graph.node for a in node.attribute if a.HasField("t"))
    sizes = Counter[int]()
    for tensor in (*model.graph.initializer, *held):
        sizes[tensor.data_type] += 4 * math.prod(tensor.dims)
    return sizes


def products(model: onnx.ModelProto, feeds: dict[str, np.ndarray]) -> Counter[int]:
    """Of Conv, ConvTranspose, Gemm and MatMul in one run, by type."""
    probe = onnx.ModelProto.FromString(model.SerializeToString())
    kinds = ("Conv", "ConvTranspose", "Gemm", "MatMul")
    layers = [node for node in model.graph.node if node.op_type in kinds]
    names = list({name: 0 for node in layers for name in (*node.input[:2], node.output[0])})
    declared = {info.name for info in probe.graph.output}
    probe.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in declared)
    values, work = dict(zip(names, session(probe).run(names, feeds))), Counter[int]()
    for node in layers:
        x, weight, y = (values[name] for name in (*node.input[:2], node.output[0]))
        if node.op_type == "ConvTranspose":
            count = x.size * weight[0].size
        else:
            count = y.size * (weight[0].size if node.op_type == "Conv" else x.shape[-1])
        work[F16 if y.dtype == np.float16 else F32] += count
    return work


def _share(counts: Counter[int]) -> float:
    return counts[F16] / (counts[F16] + counts[F32])


def rows(names: list[str]) -> Iterator[list[object]]:
    all_weights, all_work = Counter[int](), Counter[int]()
    for name in names:
        source = built(name)
        feeds, model = dict(np.load(inputs_of(source))), onnx.load(source)
        half = normfold.optimize(source, precision="float16", check=False).model
        weights, work = weight_bytes(half), products(half, feeds)
        all_weights, all_work = all_weights + weights, all_work + work
        casts = sum(n.name.endswith(("float16/Cast", "float32/Cast")) for n in half.graph.node)
        expected, figures = first_output(model, feeds), []
        for candidate in (half, plainly_converted(source, feeds)):
            actual = candidate and first_output(lowered(candidate, everything=False), feeds)
            is_alike = candidate and actual.shape == expected.shape
            figures.append(f"{snr(expected, actual):.1f}" if is_alike else "")
        yield [name, f"{_share(weights):.1%}", f"{_share(work):.1%}", casts, *figures]
    yield ["all", f"{_share(all_weights):.2%}", f"{_share(all_work):.2%}", "", "", ""]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [name for name in MODELS if not any(part in name for part in _UNFIT)]
    parser.add_argument("models", nargs="*", default=usual)
    print_table(HEADER, rows(parser.parse_args().models))
