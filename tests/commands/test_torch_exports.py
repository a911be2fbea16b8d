import onnx_ir as ir
import pytest
import torch
from torch import nn

import normfold
from normfold.testing import assert_parity
from tests.cases import judge
from tests.helpers import PRIMITIVES, TARGETS, op_types, reasons, run
from tests.torch_models import conv, every_norm, exported, images, prepared, regularized

TRAINING_OPS = {"Dropout", "BatchNormalization", "RandomUniformLike", "RandomUniform", "Bernoulli"}


def assert_equals_eval_mode(model, module):
    assert judge.validity_errors(model) == []
    x = images()
    torch.testing.assert_close(
        torch.from_numpy(run(model, x=x.numpy())[0]), module.eval()(x), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("exporter", [11, 13, 17, "dynamo"])
def test_every_norm_of_a_module_is_dealt_with(exporter, tmp_path):
    module = prepared(every_norm)
    dynamic = {} if exporter == "dynamo" else {"dynamic_axes": {"x": {0: "N", 2: "H", 3: "W"}}}
    model = exported(module, exporter, tmp_path, **dynamic)
    for target in TARGETS:
        result = normfold.optimize(model, target=target)
        assert result.report
        assert_equals_eval_mode(result.model, module)
    assert not {*PRIMITIVES, "BatchNormalization"} & set(op_types(result.model)) and not reasons(
        result
    )


@pytest.mark.parametrize("exporter", [12, 14, 17, "dynamo"])
def test_training_export_becomes_eval_mode(exporter, tmp_path):
    module = prepared(regularized, *[nn.Dropout2d(0.4)] * (exporter == "dynamo"))
    result = normfold.optimize(exported(module, exporter, tmp_path, train=True))
    assert result.report and not TRAINING_OPS & set(op_types(result.model))
    assert result.report.mode_changes["Dropout"] == 2
    assert_equals_eval_mode(result.model, module)


@pytest.mark.parametrize("opset", [12, 17])
def test_instance_norm_with_tracked_statistics_is_folded(opset, tmp_path):
    module = prepared(
        lambda: nn.Sequential(
            conv(3, 4), nn.InstanceNorm2d(4, affine=True, track_running_stats=True)
        )
    )
    result = normfold.optimize(exported(module, opset, tmp_path, train=True))
    assert result.report and "BatchNormalization" not in op_types(result.model)
    assert_equals_eval_mode(result.model, module)


@pytest.mark.parametrize("exporter", [14, "dynamo"])
def test_untracked_batch_norm_keeps_its_function(exporter, tmp_path):
    module = prepared(
        lambda: nn.Sequential(conv(3, 4), nn.BatchNorm2d(4, track_running_stats=False))
    )
    result = normfold.optimize(exported(module, exporter, tmp_path))
    assert reasons(result) == ["batch-statistics"] and not result.report.mode_changes
    assert_equals_eval_mode(result.model, module)


def test_result_is_of_the_kind_that_was_given(tmp_path):
    module = prepared(lambda: nn.Sequential(conv(3, 64), nn.BatchNorm2d(64), conv(64, 8))).eval()
    program = torch.onnx.export(module, (images(),), optimize=False, verbose=False)
    before = str(program.model)
    for given in (program, program.model):
        result = normfold.optimize(given).model
        assert type(result) is type(given) and str(program.model) == before
        ir.save(
            getattr(result, "model", result), tmp_path / "saved.onnx", external_data="saved.data"
        )
        assert normfold.check(given, tmp_path / "saved.onnx")
    x = images()
    torch.testing.assert_close(normfold.optimize(program).model(x)[0], module(x))


def test_assert_parity_takes_a_module_and_leaves_it_alone(tmp_path):
    module = prepared(every_norm)
    model = normfold.optimize(exported(module, 17, tmp_path)).model
    assert assert_parity(module.train(), model) and module.training
    module[1].weight.data[3] *= 1.02
    with pytest.raises(AssertionError, match=r"differ at layer.*worst element"):
        assert_parity(module, model)
