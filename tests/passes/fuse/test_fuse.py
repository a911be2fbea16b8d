import numpy as np
import onnx
import onnx.inliner
import pytest
from onnx.reference import ReferenceEvaluator

import normfold
from tests.cases import REGISTRY
from tests.cases.builder import F16, F64, centre, instance_norm_groups, ints, rms_scale, standardize
from tests.helpers import (
    PRIMITIVES,
    TARGETS,
    case_of,
    op_types,
    optimized,
    parse,
    reasons,
    rewritten,
    run,
)

LN, RMS, IN = "LayerNormalization", "RMSNormalization", "InstanceNormalization"


@pytest.mark.parametrize(
    ("norm", "op", "answer"),
    [(standardize, LN, (-1.34, -0.45, 0.45, 1.34)), (rms_scale, RMS, (0.37, 0.73, 1.10, 1.46))],
)
def test_known_answer(norm, op, answer):
    model = rewritten(lambda g: norm(g, g.input(1, 4))).model
    assert op_types(model) == [op]
    np.testing.assert_allclose(run(model, x=np.float32([[2, 4, 6, 8]]))[0][0], answer, atol=5e-3)


@pytest.mark.parametrize("source", ["Tanh", "square", "mean", "product"])
def test_layer_norm_is_never_half_fused(source):
    def build(g):
        x = g.input("N", "T", 8)
        makers = {
            "square": lambda: g.Mul(x, x),
            "mean": lambda: g.mean(x, (1,)),
            "product": lambda: g.Mul(x, g.Tanh(x)),
        }
        return standardize(g, makers.get(source, lambda: g.Tanh(x))())

    ops = op_types(rewritten(build, opset=23).model)
    assert ops[-1] == LN and "Sub" not in ops


def test_layer_norm_that_another_tool_half_fused_is_completed():
    model = rewritten(
        lambda g: g.RMSNormalization(centre(g, g.input("N", 8)), g.gain(8)), opset=23
    ).model
    assert op_types(model) == [LN]


@pytest.mark.parametrize("distributed", [False, True])
def test_scale_and_shift_known_only_at_run_time(distributed):
    def build(g):
        x, scale, shift = (
            g.input("N", 4, 7),
            g.input("N", 4, 1, name="s"),
            g.input("N", 4, 1, name="b"),
        )
        c = centre(g, x)
        inverse = g.Reciprocal(g.Sqrt(g.Add(g.mean(g.Mul(c, c)), 1e-5)))
        y = g.Mul(c, g.Mul(inverse, scale)) if distributed else g.Mul(g.Mul(c, inverse), scale)
        return g.Add(y, shift)

    ops = op_types(rewritten(build, target="generic").model)
    assert ops == ["LayerNormalization", "Mul", "Add"]


def test_weights_that_are_inputs_go_into_the_op():
    def build(g):
        y = standardize(g, g.input("N", "T", 8))
        return g.Add(g.Mul(y, g.input(8, name="scale")), g.input(8, name="bias"))

    (node,) = rewritten(build).model.graph.node
    assert (node.op_type, list(node.input)) == (LN, ["x", "scale", "bias"])


def test_last_axis_of_unknown_length():
    assert not PRIMITIVES & set(
        op_types(rewritten(lambda g: standardize(g, g.input("N", "T", "W"))).model)
    )


def test_scale_has_exactly_the_shape_of_the_normalized_axes():
    model = rewritten(lambda g: g.affine(standardize(g, g.input("N", 2, 3, 4, 5), (3, 4)), 5)).model
    assert op_types(model) == [LN]
    assert [list(tensor.dims) for tensor in model.graph.initializer] == [[4, 5], [4, 5]]


def test_group_statistics_spread_back_over_the_channels():
    def build(g):
        x = g.input(2, 4, 5, 6)
        view = g.Reshape(x, ints(2, 4, 5, 3, 2))

        def spread(y):
            return g.Reshape(g.Expand(g.mean(y, (1, 2, 4)), ints(2, 1, 1, 3, 2)), ints(2, 1, 1, 6))

        mean = spread(view)
        variance = g.Sub(spread(g.Mul(view, view)), g.Mul(mean, mean))
        return g.affine(g.Div(g.Sub(x, mean), g.Sqrt(g.Add(variance, 1e-5))), 6)

    ops = op_types(rewritten(build, target="generic").model)
    assert ops == ["Transpose", "Slice", "Gather", "Sub", "GroupNormalization", "Transpose"]


def test_reshape_that_mixes_rows_and_columns_is_no_way_back():
    def build(g):
        x = g.input(4, 6)
        c = g.Sub(x, g.Reshape(g.Expand(g.mean(g.Reshape(x, ints(6, 4))), ints(6, 4)), ints(4, 6)))
        return rms_scale(g, c)

    assert LN not in op_types(rewritten(build).model)


@pytest.mark.parametrize(("between", "transposes"), [("Relu", 0), ("Softmax", 2)])
def test_transposes_cancel_only_across_elementwise_ops(between, transposes):
    def build(g):
        x = g.Transpose(g.input("N", 6, "H", "W"), perm=[0, 2, 3, 1])
        y = g.affine(standardize(g, x, (1, 2)), 6)
        return g.Transpose(getattr(g, between)(y), perm=[0, 3, 1, 2])

    assert op_types(rewritten(build, target="generic").model).count("Transpose") == transposes


def test_instance_norm_is_not_made_where_it_has_no_cuda_kernel():
    def build(g):
        return g.affine(standardize(g, g.conv(g.input("N", 4, "H", "W"), 4, 4), (2, 3)), 4, 1, 1)

    assert op_types(rewritten(build, opset=23, target="generic").model) == ["Conv", IN]
    assert not {IN, *PRIMITIVES} & set(op_types(rewritten(build, opset=23).model))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("norm", "axes"), [(standardize, (2,)), (rms_scale, (2,)), (standardize, (2, 3))]
)
def test_fusion_cures_float16_overflow(norm, axes, target):
    shape = (2, 3, 8) if axes == (2,) else (2, 3, 4, 5)
    case = case_of(lambda g: norm(g, g.input(*shape), axes), dtype=F16, opset=18)
    x = np.random.default_rng(0).normal(0, 500, shape).astype(F16)
    c = x.astype(F64) - x.astype(F64).mean(axes, keepdims=True) * (norm is standardize)
    truth = c / np.sqrt((c**2).mean(axes, keepdims=True))

    def error_in_true_float16(model):
        # Expanded, the fused ops compute in the types that their definitions prescribe.
        typed = onnx.shape_inference.infer_shapes(model)
        for tensor in typed.graph.initializer:
            typed.graph.value_info.append(
                onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
        fused = [("", op) for op in (LN, RMS)]
        plain = onnx.inliner.inline_selected_functions(typed, fused, inline_schema_functions=True)
        with np.errstate(all="ignore"):
            return np.abs(ReferenceEvaluator(plain).run(None, {"x": x})[0] - truth).max()

    assert normfold.inspect(case.model).sites[0].overflow_risk
    assert not error_in_true_float16(case.model) < 0.5
    assert error_in_true_float16(optimized(case, target=target).model) < 5e-3


def test_statistics_in_float32_are_no_overflow_risk():
    assert not normfold.inspect(REGISTRY["ln_cast_wrapped"]().model).sites[0].overflow_risk


@pytest.mark.parametrize(("epsilon", "ops"), [(2.0**-17, [LN]), (1e-5, None)])
def test_float64_fuses_only_if_float32_holds_its_epsilon(epsilon, ops):
    result = rewritten(lambda g: standardize(g, g.input("N", 8), eps=epsilon), dtype=F64)
    assert op_types(result.model) == ops if ops else reasons(result) == ["epsilon-precision"]


BODY = """
    mean = ReduceMean<axes = [-1]>(row) c = Sub(row, mean) square = Mul(c, c)
    v = ReduceMean<axes = [-1]>(square) padded = Add(v, eps) deviation = Sqrt(padded)
    z = Div(c, deviation) out = Mul(z, gain)
"""
CONSTANTS = "<float eps = {1e-5}, float[4] gain = {1, -2, 3, 0.5}, int64 trips = {3}>"


@pytest.mark.parametrize(
    "graph",
    [
        f"""y = Loop(trips, "", x) <body = b (int64 i, bool go, float[3, 4] row)
            => (bool on, float[3, 4] out) {{ on = Identity(go) {BODY} }}>""",
        f"y = Scan(x) <num_scan_inputs = 1, body = b (float[4] row) => (float[4] out) {{{BODY}}}>",
    ],
    ids=["Loop", "Scan"],
)
def test_norm_in_a_body(graph):
    model = parse(f"g (float[3, 4] x) => (float[3, 4] y) {CONSTANTS} {{ {graph} }}")
    result = normfold.optimize(model)
    assert result.report and op_types(result.model)[-1] == LN
    x = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
    np.testing.assert_allclose(run(result.model, x=x)[0], run(model, x=x)[0], atol=1e-5)


def test_norm_after_an_op_that_normfold_does_not_know():
    model = parse(
        f"g (float[3, 4] x) => (float[3, 4] out) {CONSTANTS} {{ row = local.Mystery(x) {BODY} }}"
    )
    result = normfold.optimize(model)
    assert op_types(result.model) == ["Mystery", LN]
    assert [item.verdict for item in result.report.comparisons] == ["agree", "inconclusive"]


def test_weight_normalization_is_evaluated_and_then_folded():
    def build(g):
        direction = g.const(g.weight(4, 3, 3, 3))
        weight = g.Mul(g.Div(direction, g.ReduceL2(direction, axes=[1, 2, 3])), g.gain(4, 1, 1, 1))
        return g.bn(g.Conv(g.input("N", 3, "H", "W"), weight), 4)

    assert op_types(rewritten(build).model) == ["Conv"]


def test_weight_standardization_is_evaluated_not_switched_to_eval_mode():
    def build(g):
        flat = g.Reshape(g.weight(4, 3, 3, 3), ints(1, 4, -1))
        standard = g.BatchNormalization(flat, *g.stats(4), training_mode=1, out=3)[0]
        return g.Conv(g.input("N", 3, "H", "W"), g.Reshape(standard, ints(4, 3, 3, 3)))

    result = rewritten(build)
    assert op_types(result.model) == ["Conv"] and not result.report.mode_changes


@pytest.mark.parametrize(
    ("shape", "axes"), [((1, 384, 384, 4), (1, 2)), ((1, 4, 384, 384), (2, 3))]
)
def test_rounding_in_a_long_sum_is_no_failure(shape, axes):
    case = case_of(lambda g: standardize(g, g.Relu(g.input(*shape)), axes))
    result = normfold.optimize(case.model)
    assert (
        result.report and IN in op_types(result.model) and normfold.check(case.model, result.model)
    )


def test_rounding_inside_a_large_instance_norm_is_no_failure():
    def build(g):
        x = g.Relu(g.input(1, 8, 256, 256))
        return g.affine(
            g.Reshape(instance_norm_groups(g, x, np.ones(2), np.zeros(2)), g.Shape(x)), 8, 1, 1
        )

    result = normfold.optimize(case_of(build).model, target="generic")
    assert result.report and op_types(result.model)[-1] == "GroupNormalization"


def root_of_mean(g, square):
    return g.Sqrt(g.Add(g.mean(square), 1e-3))


def filled(g, number, like):
    return g.ConstantOfShape(
        g.Shape(like), value=onnx.numpy_helper.from_array(np.float32([number]))
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x: g.Div(x, root_of_mean(g, g.Mul(g.Cast(x, to=1), g.Cast(x, to=1)))),
        lambda g, x: g.Div(g.Tanh(x), root_of_mean(g, g.Mul(g.Tanh(x), g.Tanh(x)))),
        lambda g, x: g.Div(x, g.Sqrt(g.mean(g.Add(g.Mul(x, x), 1e-3)))),
        lambda g, x: g.Div(x, root_of_mean(g, g.Mul(g.Pow(g.Mul(x, 0.125), 2.0), 64.0))),
        lambda g, x: g.Div(x, g.Sqrt(g.Add(m := g.mean(g.Mul(x, x)), filled(g, 1e-3, m)))),
        lambda g, x: g.Mul(rms_scale(g, x), g.Expand(g.gain(8), g.Shape(x))),
    ],
    ids=["cast twice", "input twice", "ε inside", "prescaled", "filled ε", "expanded scale"],
)
def test_unusual_spelling(build):
    ops = op_types(rewritten(lambda g: build(g, g.input("N", "T", 8))).model)
    assert [op for op in ops if op != "Tanh"] == [RMS]


def test_expressions_that_only_look_alike_are_not_one_input():
    def build(g):
        x = g.input("N", 8)
        return g.Div(g.LeakyRelu(x, alpha=0.1), root_of_mean(g, g.Pow(g.LeakyRelu(x), 2.0)))

    assert rewritten(build).report.rewrites == []


def test_constant_does_not_fix_the_batch_size():
    model = case_of(lambda g: g.Mul(standardize(g, g.input("N", 4)), g.gain(2, 1))).model
    x = np.float32([[1, 2, 4, 8]])
    result = normfold.optimize(model).model
    np.testing.assert_allclose(run(result, x=x)[0], run(model, x=x)[0], rtol=1e-5)


def test_model_that_only_casts_to_bfloat16_gets_no_op_in_that_type():
    def build(g):
        x = g.Cast(g.Cast(g.input("N", 8), to=16), to=1)
        return g.Cast(g.Cast(rms_scale(g, x), to=16), to=1)

    assert RMS in op_types(rewritten(build).model)  # `rewritten` runs it, on the CPU.


def test_one_group_keeps_its_scale_per_channel():
    def build(g):
        y = instance_norm_groups(g, g.conv(g.input("N", 4, 5, 5), 4, 4), np.ones(1), np.zeros(1))
        return g.affine(g.Reshape(y, ints(-1, 4, 3, 3)), 4, 1, 1)

    result = rewritten(build, target="generic")
    assert op_types(result.model) == ["Conv", "GroupNormalization"]
    assert result.report.sites[0].kind == "GroupNorm"
