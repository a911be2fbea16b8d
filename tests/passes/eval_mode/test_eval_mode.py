import numpy as np
import pytest
from onnx import helper

import normfold
from tests.cases import REGISTRY, judge
from tests.cases.builder import standardize
from tests.helpers import case_of, op_types, optimized, run

X = np.arange(1, 13, dtype=np.float32).reshape(3, 4)


def converted(build, **options):
    result = normfold.optimize(case_of(lambda g: build(g, g.input("N", 4))).model, **options)
    assert result.report and judge.validity_errors(result.model) == []
    return result


def below(g, x, level):
    return g.Less(g.RandomUniformLike(x), level)


def test_used_mask_becomes_all_true():
    def build(g, x):
        y, mask = g.Dropout(x, 0.5, True, out=2)
        return g.Add(y, g.Cast(mask, to=1))

    np.testing.assert_array_equal(run(converted(build).model, x=X)[0], X + 1)


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x: g.Where(g.GreaterOrEqual(g.RandomUniformLike(x), 0.25), g.Div(x, 0.75), 0.0),
        lambda g, x: g.Mul(g.Mul(x, g.Cast(g.Greater(0.5, g.RandomUniformLike(x)), to=1)), 2.0),
        lambda g, x: g.Mul(g.Div(g.Bernoulli(g.Expand(0.9, g.Shape(x))), 0.9), x),
        lambda g, x: g.Div(g.Mul(x, g.Bernoulli(g.Mul(g.Expand(1.0, g.Shape(x)), 0.9))), 0.9),
        lambda g, x: g.Div(g.Mul(x, g.Sub(1.0, g.Cast(below(g, x, 0.2), to=1))), 0.8),
        lambda g, x: g.Mul(x, g.Where(below(g, x, 0.8), 1.25, 0.0)),
        lambda g, x: g.Div(g.Where(below(g, x, 0.2), g.Mul(x, 0.0), x), 0.8),
        lambda g, x: g.Div(g.Mul(x, g.Ceil(g.Sub(g.RandomUniformLike(x), 0.2))), 0.8),
    ],
)
def test_dropout_spelled_in_primitives_is_removed(build):
    assert op_types(converted(build).model) == ["Identity"]


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x: g.Add(x, g.RandomNormalLike(x)),
        lambda g, x: g.Mul(x, g.Div(g.RandomUniformLike(x), 0.5)),
        lambda g, x: g.Mul(g.Div(x, 0.7), g.Cast(g.Less(g.RandomUniformLike(x), 0.5), to=1)),
        lambda g, x: g.Mul(x, g.Where(below(g, x, 0.5), 1.5, 0.5)),
    ],
)
def test_chance_that_belongs_to_the_model_stays(build):
    report = converted(build).report
    assert report.rewrites == [] and any("stays random" in note for note in report.notes)


@pytest.mark.parametrize(
    ("rule", "op", "name"),
    [("dropout", "Dropout", "train_dropout"), ("batchnorm", "BatchNormalization", "train_bn")],
)
def test_skip_keeps_training_mode(rule, op, name):
    result = normfold.optimize(REGISTRY[name]().model, skip=rule)
    assert result.report and op in op_types(result.model) and not result.report.mode_changes


def test_summary_says_that_outputs_change_and_which_are_dropped(tmp_path, cli):
    case = REGISTRY["train_bn_statistics_outputs"]()
    source, output = tmp_path / "m.onnx", tmp_path / "m.opt.onnx"
    source.write_bytes(case.model.SerializeToString())
    status, summary = cli("optimize", source)
    assert status == 0 and "Outputs change on purpose" in summary and "1 BatchNorm" in summary
    assert all(f"'{info.name}'" in summary for info in case.model.graph.output[1:])
    status, summary = cli("check", source, output)
    assert status == 1 and "--eval" in summary
    assert cli("check", source, output, "--eval")[0] == 0


@pytest.mark.parametrize("opset", [10, 11])
def test_dropout_whose_mask_has_no_defined_value_stays_at_its_opset(opset):
    def build(g):
        y, mask = g.Dropout(standardize(g, g.input("N", 4)), ratio=0.2, out=2)
        return helper.make_tensor_value_info(g.Add(y, g.Cast(mask, to=1)), 1, ["N", 4])

    result = optimized(case_of(build, opset=opset))
    assert "Dropout" in op_types(result.model) and result.report.candidate.opset == opset
