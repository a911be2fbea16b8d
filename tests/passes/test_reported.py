"""Norms as public files and bug reports have them."""

import numpy as np
import onnx
import pytest
from onnx import helper, inliner

import normfold
from tests.cases import judge
from tests.cases.builder import ints
from tests.helpers import graph, noise, op_types, reasons, rewritten


def result_of(model, **options):
    result = normfold.optimize(model, target="generic", strict=True, **options)
    assert judge.validity_errors(result.model) == [] and "check-failed" not in reasons(result)
    return result


def keras_layer_norm(g, axes=(0, 2, 3)):
    x = g.input("N", "T", 8)
    shape = g.Shape(x)
    batch, time, width = (g.Slice(shape, ints(i), ints(i + 1)) for i in range(3))
    rows = g.Mul(batch, time)
    view = g.Reshape(x, g.Concat(ints(1), rows, width, ints(1), axis=0))
    mean = g.ReduceMean(view, axes=[0, 2, 3])
    squares = g.ReduceSumSquare(g.Sub(view, mean), axes=[0, 2, 3], keepdims=0)
    count = g.Cast(g.ReduceProd(g.Gather(g.Shape(view), ints(*axes)), keepdims=0), to=1)
    statistics = g.Squeeze(mean, ints(0, 2, 3)), g.Div(squares, count)
    y = g.BatchNormalization(view, g.Expand(1.0, rows), g.Expand(0.0, rows), *statistics)
    return helper.make_tensor_value_info(g.affine(g.Reshape(y, shape), 8), 1, ["N", "T", 8])


def test_keras_layer_norm():
    assert op_types(rewritten(keras_layer_norm, opset=15).model) == ["LayerNormalization"]
    other_count = rewritten(lambda g: keras_layer_norm(g, (1, 2)), opset=15)
    assert "BatchNormalization" in op_types(other_count.model)


@pytest.mark.parametrize(
    ("view", "gain", "op"),
    [
        ([1, 48, 6], (6,), "LayerNormalization"),
        ([1, 8, 36], (4, 1, 1), "InstanceNormalization"),
        ([1, 4, 72], (4, 1, 1), "GroupNormalization"),
        ([2, 4, 36], (4, 1, 1), "BatchNormalization"),
    ],
)
def test_training_batch_norm_over_other_axes(view, gain, op):
    body = """v = Reshape(x, view) b, p, q = BatchNormalization<training_mode=1>(v, g, z, m, s)
        r = Reshape(b, back) y = Mul(r, G)"""
    vectors = dict(zip("gzms", (np.full(view[1], value) for value in (1.0, 0.0, 0.0, 1.0))))
    text = f"(float[2,4,6,6] x) => (float[2,4,6,6] y) {{ {body} }}"
    result = result_of(graph(text, view=view, back=[2, 4, 6, 6], G=noise(*gain), **vectors))
    assert [kind for kind in op_types(result.model) if "Norm" in kind] == [op]
    assert ("batch-statistics" in reasons(result)) == (op == "BatchNormalization")


def expanded(text, opset, rank):
    model = graph(text, opset, G=noise(8), B=noise(8, seed=1))
    (node,) = model.graph.node
    schema = onnx.defs.get_schema(node.op_type, opset)
    shapes = [[None] * rank, [8], [8]][: len(node.input)]
    types = [helper.make_tensor_type_proto(1, shape).SerializeToString() for shape in shapes]
    body = schema.get_context_dependent_function(node.SerializeToString(), types)
    given = {attribute.name for attribute in node.attribute}
    defaults = (item.default_value for name, item in schema.attributes.items() if name not in given)
    node.attribute.extend(defaults)
    model.functions.append(onnx.FunctionProto.FromString(body))
    model.functions[0].domain = node.domain = "local"
    del model.functions[0].output[len(node.output) :]
    return inliner.inline_local_functions(model)


@pytest.mark.parametrize(
    ("outputs", "line", "opset"),
    [
        ("", "y = LayerNormalization(x, G, B)", 17),
        (", float[n,8,1] m, float[n,8,1] i", "y, m, i = LayerNormalization(x, G, B)", 17),
        ("", "y = RMSNormalization(x, G)", 23),
        ("", "y = GroupNormalization<num_groups=2>(x, G, B)", 21),
    ],
)
def test_own_expansions_fuse_back(outputs, line, opset):
    text = f"(float[n,8,8] x) => (float[n,8,8] y{outputs}) {{ {line} }}"
    assert not {"ReduceMean", "Sqrt"} & set(op_types(result_of(expanded(text, opset, 3)).model))


def test_weights_that_are_inputs_fold_only_when_frozen():
    text = (
        "(float[n,4] x) => (float[n,4] y) { h = Gemm(x, W) y = BatchNormalization(h, g, b, m, v) }"
    )
    model = graph(text, W=noise(4, 4), **dict(zip("gbmv", np.abs(noise(4, 4, seed=1)) + 0.1)))
    weights = model.graph.initializer
    model.graph.input.extend(helper.make_tensor_value_info(t.name, 1, t.dims) for t in weights)
    assert "--freeze-weights" in result_of(model).report.sites[0].remedy
    frozen = result_of(model, freeze_weights=True).model
    assert op_types(frozen) == ["Gemm"] and len(frozen.graph.input) == 1
    assert normfold.check(model, frozen)


@pytest.mark.parametrize(("lowest", "folds"), [(127, True), (128, False)])
def test_batch_norm_behind_a_fake_quantized_weight(lowest, folds):
    body = """q = QuantizeLinear<axis=0>(W, step, zero) w = DequantizeLinear<axis=0>(q, step, zero)
        h = Conv(x, w) y = BatchNormalization(h, g, b, m, v)"""
    weight = -np.abs(noise(4, 3, 3, 3))  # A code of -128 has no mirror image.
    steps = {"step": np.abs(weight).max((1, 2, 3)) / lowest, "zero": np.zeros(4, np.int8)}
    norm = {"g": [1.3, -0.7, 0.4, 2.1], "b": noise(4), "m": noise(4) / 3, "v": np.full(4, 0.7)}
    text = f"(float[n,3,8,8] x) => (float[n,4,6,6] y) {{ {body} }}"
    kinds = op_types(result_of(graph(text, W=weight, **steps, **norm)).model)
    assert (kinds == ["QuantizeLinear", "DequantizeLinear", "Conv"]) == folds


@pytest.mark.parametrize(("matrix", "is_norm"), [("W", True), ("V", False)])
def test_spectral_norm(matrix, is_norm):
    body = f"t = MatMul({matrix}, v) s = MatMul(u, t) w = Div(W, s) y = MatMul(x, w)"
    weights = {"W": noise(4, 4), "V": noise(4, 4, seed=1), "u": noise(4), "v": noise(4, seed=2)}
    model = graph(f"(float[n,4] x) => (float[n,4] y) {{ {body} }}", **weights)
    assert (op_types(result_of(model).model) == ["MatMul"]) == is_norm


@pytest.mark.parametrize(("layer", "folds"), [("Gemm(s, W)", True), ("Tanh(s)", False)])
def test_scaler(layer, folds):
    scaler = "ai.onnx.ml.Scaler<offset=[1.0, -2.0, 0.5], scale=[0.5, 2.0, 0.1]>"
    text = f"(float[n,3] x) => (float[n,3] y) {{ s = {scaler}(x) y = {layer} }}"
    model = graph(text, W=noise(3, 3))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    assert (op_types(result_of(model, fold_scales=True).model) == ["Gemm"]) == folds


@pytest.mark.parametrize(("layer", "folds"), [("MatMul(x, W)", True), ("Tanh(x)", False)])
def test_scaler_behind_a_layer(layer, folds):
    scaler = "ai.onnx.ml.Scaler<offset=[1.0, -2.0, 0.5], scale=[0.5, 2.0, 0.1]>"
    model = graph(
        f"(float[n,3] x) => (float[n,3] y) {{ s = {layer} y = {scaler}(s) }}", W=noise(3, 3)
    )
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    assert (
        {"Scaler", "Mul"}.isdisjoint(op_types(result_of(model, fold_scales=True).model))
    ) == folds
