"""Quantization-aware training scales a weight by its BatchNorm, and divides that out again."""

import numpy as np
import onnx
import pytest

import normfold
from tests.helpers import graph, initializer, noise, op_types, reasons, run

LAYERS = {
    "Gemm": "h = Gemm<transB=1>(x, weight)",
    "MatMul": "turned = Transpose(weight) h = MatMul(x, turned)",
    "Conv": "h = Conv(x, weight)",
}
GAMMA, VARIANCE = noise(32, seed=1), 0.01 + abs(noise(32, seed=2))
SCALE = GAMMA / np.sqrt(VARIANCE + np.float32(1e-5))


def trained(layer, *, is_per_channel, has_bias=True, divisor=SCALE):
    spatial = (1,) if layer == "Conv" else ()
    weight = noise(32, 6, *spatial) * SCALE.reshape(-1, 1, *spatial)
    steps = abs(weight).reshape(32, -1).max(1 if is_per_channel else None) / 127
    sizes = ",5" if spatial else ""
    text = f"""(float[n,6{sizes}] x) => (float[n,32{sizes}] y) {{
        codes = QuantizeLinear<axis=0>(W, steps, zero)
        weight = DequantizeLinear<axis=0>(codes, steps, zero) {LAYERS[layer]}
        plain = Div(h, divisor) {"z = Add(plain, b)" if has_bias else ""}
        y = BatchNormalization({"z" if has_bias else "plain"}, gamma, beta, mean, variance) }}"""
    norm = {"gamma": GAMMA, "beta": noise(32, seed=3), "mean": noise(32), "variance": VARIANCE}
    vectors = {"divisor": divisor, "b": noise(32, seed=4)}
    shaped = {name: vector.reshape(-1, *spatial) for name, vector in vectors.items()}
    return graph(text, W=weight, steps=steps, zero=np.zeros(steps.shape, np.int8), **norm, **shaped)


def codes(model):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    (name,) = (node.output[0] for node in model.graph.node if node.op_type == "QuantizeLinear")
    del model.graph.output[:]
    model.graph.output.add(name=name)
    return run(model, x=noise(1, 6))[0]


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("is_per_channel", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
def test_only_a_bias_remains(layer, is_per_channel, has_bias):
    before = trained(layer, is_per_channel=is_per_channel, has_bias=has_bias)
    result = normfold.optimize(before, strict=True)
    rest = ["Transpose", "MatMul", "Add"] if layer == "MatMul" else [layer]
    assert op_types(result.model)[2:] == rest
    assert all(initializer(result.model, n) == initializer(before, n) for n in ("W", "steps"))


def off_in_one_channel():
    return SCALE * np.float32([1 + 2e-6, *[1] * 31])


@pytest.mark.parametrize("layer", LAYERS)
def test_scale_that_is_off_by_more_than_rounding_stays(layer):
    result = normfold.optimize(trained(layer, is_per_channel=False, divisor=off_in_one_channel()))
    assert "BatchNormalization" in op_types(result.model) and reasons(result) == ["quantized"]


def test_steps_behind_a_transpose_take_a_real_scale():
    before = trained("MatMul", is_per_channel=True, divisor=SCALE * (1 + abs(noise(32))))
    after = normfold.optimize(before, strict=True).model
    assert op_types(after)[2:] == ["Transpose", "MatMul", "Add"]
    np.testing.assert_array_equal(codes(after), codes(before))


def test_result_may_be_a_code_off_where_the_runtime_then_computes_in_integers():
    text = """(float[n,6] x) => (float[n,32] y) {
        fed = QuantizeLinear(x, step, middle) real = DequantizeLinear(fed, step, middle)
        weight = DequantizeLinear(W, step, zero) h = Gemm<transB=1>(real, weight)
        plain = Div(h, scale) z = BatchNormalization(plain, gamma, beta, mean, variance)
        codes = QuantizeLinear(z, wide, middle) y = DequantizeLinear(codes, wide, middle) }"""
    norm = {"gamma": GAMMA, "beta": noise(32, seed=3), "mean": noise(32), "variance": VARIANCE}
    steps = {"step": 0.05, "wide": 0.1, "zero": np.int8(0), "middle": np.uint8(128)}
    result = normfold.optimize(
        graph(text, W=np.int8(noise(32, 6) * 20), scale=SCALE, **norm, **steps), strict=True
    )
    errors = {item.scope: item.error for item in result.report.comparisons}
    assert errors["output"] == 0 < errors["shipped"]
