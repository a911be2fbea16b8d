"""The check of one rewrite must fail for wrong patches that no rule makes today."""

import numpy as np
import onnx_ir as ir
import pytest

import normfold
from normfold.graph import adapters, shapes
from normfold.graph.load import load
from normfold.graph.patch import Constant, Patch, copy_of, outputs_of
from normfold.graph.workspace import Workspace
from normfold.options import Settings
from normfold.pipeline.driver import Driver
from normfold.remarks import Refusal
from normfold.verify.runtime import Runtime
from tests.cases.builder import standardize
from tests.helpers import case_of, op_types, reasons


@pytest.mark.parametrize("row", [None, 1, 49])
def test_every_row_of_a_table_is_read(row):
    table = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    case = case_of(lambda g: g.Gather(table, g.input(2, values=[np.zeros(2, np.int64)] * 2)))
    changed = table * (np.arange(50) != row)[:, None]
    with Runtime(Settings.of({})) as runtime:
        driver = Driver(Workspace(load(case.model)), runtime, check=True)
        step = copy_of(driver.nodes()[0], {0: Constant(ir.Tensor(changed))})
        if row is None:
            assert driver.apply(Patch("test", outputs_of(step)))
        else:
            with pytest.raises(Refusal, match="failed its own check"):
                driver.apply(Patch("test", outputs_of(step)))


def test_rewrite_that_rests_on_a_wrong_shape_is_not_applied(monkeypatch):
    monkeypatch.setitem(shapes._RULES, "Tanh", lambda node, facts: (2, 5))
    result = normfold.optimize(case_of(lambda g: standardize(g, g.Tanh(g.input(2, 6)))).model)
    assert reasons(result) == ["check-failed"] and "[2, 6]" in result.report.sites[0].because
    assert result.report and "LayerNormalization" not in op_types(result.model)


def clipped_norm():
    return case_of(lambda g: g.Clip(standardize(g, g.input("N", 8)), min=-1.0), opset=9).model


def test_opset_patches_are_checked_and_reported():
    report = normfold.optimize(clipped_norm()).report
    (raised,) = [item for item in report.rewrites if item.rule == "raise-opset"]
    assert raised.added == ["Clip"]
    assert raised.place in [item.name for item in report.comparisons if item.scope == "rewrite"]


def test_wrong_opset_patch_keeps_the_opset(monkeypatch):
    def forgetful(node, facts, entered):
        return outputs_of(copy_of(node, min=None))

    monkeypatch.setitem(adapters.ADAPTERS, "Clip", forgetful)
    result = normfold.optimize(clipped_norm())
    assert result.report and result.report.candidate.opset == 9
