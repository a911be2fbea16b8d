"""The rules that `tools.matrix` has found, each beside a near miss. No such runtime is needed."""

import json

import numpy as np
import onnx
import pytest

import normfold
from normfold.targets import measured
from tests.cases.builder import Builder, ints, rms_scale, standardize
from tests.helpers import case_of, graph, noise, op_types, rewritten
from tools.matrix.runtimes import PLACES

LN, RMS = "LayerNormalization", "RMSNormalization"
GN, IN = "GroupNormalization", "InstanceNormalization"


def after_a_layer(g, *shape):
    return g.MatMul(g.input(*shape), g.weight(shape[-1], shape[-1]))


def rms(*shape, axes=(-1,)):
    def build(g):
        x = after_a_layer(g, *shape)
        return g.Div(x, g.Sqrt(g.Add(g.ReduceMean(g.Mul(x, x), axes=axes), 1e-5)))

    return build


def instances(*sizes):
    def build(g):
        x = g.Conv(g.input(1, 4, *sizes), g.weight(4, 4, *[1] * len(sizes)))
        return g.Mul(
            standardize(g, x, list(range(2, 2 + len(sizes)))), g.gain(4, *[1] * len(sizes))
        )

    return build


def groups(*sizes):
    def build(g):
        sets = g.Reshape(after_a_layer(g, 1, 8, *sizes), ints(1, 2, -1))
        return g.Mul(
            g.Reshape(standardize(g, sets, [2]), ints(1, 8, *sizes)), g.gain(8, *[1] * len(sizes))
        )

    return build


@pytest.mark.parametrize(
    ("target", "op", "taken", "refused"),
    [
        ("ncnn", RMS, rms(1, 3, 8), rms(1, 3, 8, axes=(1, 2))),
        ("ncnn", IN, instances(5, 6), instances(5)),
        ("opencv", IN, instances(5, 6), instances(4, 5, 6)),
        ("qnn", RMS, rms(1, 3, 8), rms(1, 5, 3, 8)),
        ("tensorrt:10.15", GN, groups(5, 6), groups()),
    ],
)
def test_an_op_is_written_only_in_the_shapes_that_work(target, op, taken, refused):
    assert op in op_types(rewritten(taken, target=target).model)
    assert op in op_types(rewritten(refused, target="generic").model)
    result = rewritten(refused, target=target).model
    written = [node for node in result.graph.node if node.op_type == op]
    assert not written or (op == RMS and _is_over_one_axis_of_few(written[0], result))


def _is_over_one_axis_of_few(node, model):
    inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    rank = next(len(i.type.tensor_type.shape.dim) for i in inferred if i.name == node.input[0])
    return rank <= 3 and onnx.helper.get_node_attr_value(node, "axis") == -1


@pytest.mark.parametrize(
    ("label", "taken", "refused"),
    [("QNN", rms(1, 3, 8), rms(1, 5, 3, 8)), ("OpenCV", instances(5, 6), instances(5))],
)
def test_the_summary_names_a_runtime_that_the_default_result_breaks(label, taken, refused):
    notes = (" ".join(rewritten(build).report.notes) for build in (taken, refused))
    assert [label in text for text in notes] == [False, True]


def test_an_instance_norm_of_the_input_is_expanded_where_it_does_not_load():
    body = "h = Conv(x, W) y = InstanceNormalization(h, v, v)"
    model = graph(
        f"(float[1,4,9] x) => (float[1,4,9] y) {{ {body} }}", W=noise(4, 4, 1), v=noise(4)
    )
    assert IN not in op_types(normfold.optimize(model, target="opencv", strict=True).model)


@pytest.mark.parametrize(
    ("target", "is_inside"), [("ncnn", False), ("coreml", False), ("mnn", True)]
)
def test_a_computed_scale_stays_outside_where_it_must(target, is_inside):
    def build(g):
        return g.Mul(standardize(g, after_a_layer(g, 1, 3, 8), [-1]), g.input(1, 1, 8, name="s"))

    assert op_types(rewritten(build, target=target).model)[-1] == (LN if is_inside else "Mul")


def test_the_squeeze_behind_an_lstm_stays():
    def build(g):
        y = g.LSTM(g.input(5, 1, 4), g.weight(1, 32, 4), g.weight(1, 32, 8), hidden_size=8)
        return standardize(g, g.Transpose(g.Squeeze(y, ints(1)), perm=[1, 0, 2]), [-1])

    assert op_types(rewritten(build).model)[:2] == ["LSTM", "Squeeze"]


@pytest.mark.parametrize(
    ("target", "op", "stays_low"),
    [("webgpu", "Sin", True), ("webgpu", "Relu", False), ("ncnn", "ReduceMax", True)],
)
def test_the_opset_is_not_raised_into_a_lost_kernel(target, op, stays_low):
    result = rewritten(lambda g: getattr(g, op)(rms_scale(g, g.input(2, 8))), target=target)
    assert (RMS not in op_types(result.model)) == stays_low


def dense():
    return case_of(
        lambda g: g.Gemm(g.Relu(after_a_layer(g, 2, 8)), g.weight(8, 8), g.weight(8))
    ).model


def test_ncnn_refuses_float16_and_says_what_to_do():
    with pytest.raises(normfold.InputError, match=r"float16-safe.*fp16=1"):
        normfold.optimize(dense(), target="ncnn", precision="float16")
    assert normfold.optimize(dense(), target="ncnn", precision="float16-safe").report
    assert normfold.inspect(dense(), target="ncnn").notes


@pytest.mark.parametrize(("target", "kept"), [("tract", ["op"]), ("mnn", [])])
def test_an_op_without_float16_there_stays_float32(target, kept):
    report = normfold.optimize(dense(), target=target, precision="float16").report
    assert [risk.kind for risk in report.float16] == kept


def test_coreml_is_told_its_provider_option():
    assert any("MLProgram" in note for note in rewritten(rms(2, 8), target="coreml").report.notes)


def packed_product(bits):
    g = Builder("packed")
    codes, options = np.ones((4, 1, 4 * bits), np.uint8), {"K": 32, "N": 4, "block_size": 32}
    y = g.MatMulNBits(
        g.input(1, 32), codes, g.weight(4), bits=bits, domain="com.microsoft", **options
    )
    opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("com.microsoft", 1)]
    output = onnx.helper.make_tensor_value_info(y, onnx.TensorProto.FLOAT, [1, 4])
    body = onnx.helper.make_graph(g.nodes, "g", g.inputs, [output], g.initializers)
    return onnx.helper.make_model(body, opset_imports=opsets, ir_version=8)


def nibbles():
    model = graph("(float x) => (float[4] y) { y = DequantizeLinear(codes, x) }", 21)
    model.graph.initializer.append(
        onnx.helper.make_tensor("codes", onnx.TensorProto.INT4, [4], [1] * 4)
    )
    return model


@pytest.mark.parametrize(
    ("model", "oldest"),
    [
        (packed_product(4), "1.17"),
        (packed_product(8), "1.23"),
        (packed_product(2), "1.24"),
        (nibbles(), "1.19"),
    ],
)
def test_the_oldest_onnxruntime_has_the_ops_and_the_types(model, oldest):
    assert normfold.inspect(model).reference.oldest_onnxruntime == oldest


def test_every_runtime_of_the_matrix_has_its_row_of_lost_kernels():
    assert json.loads(measured.TABLE.read_bytes())["lost"].keys() >= PLACES.keys()
