"""The check of one rewrite must fail for wrong patches that no rule makes today."""

import numpy as np
import onnx_ir as ir
import pytest

import normfold
from normfold.graph.editable_model import EditableModel
from normfold.graph.facts import shapes
from normfold.graph.opset import adapters
from normfold.graph.patch import Constant, Patch, copy_of, outputs_of
from normfold.io.load import load
from normfold.options import Settings
from normfold.passes.driver import Driver
from normfold.passes.jobs import Job, Proposal
from normfold.passes.recipe import Recipe
from normfold.passes.registry import Pass
from normfold.records import Report
from normfold.runners.runtime import Runtime
from tests.cases.builder import standardize
from tests.helpers import case_of, op_types, parse, reasons


def tables_changed(rows):
    """Propose as one group to zero one row in each of several tables; None leaves a table alone."""
    table = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)

    def build(g):
        ids = g.input(2, values=[np.zeros(2, np.int64)] * 2)
        return [g.Gather(table, ids) for _ in rows]

    model, report = EditableModel(load(case_of(build).model)), Report("optimize", None)
    patches = [
        Patch(
            outputs_of(
                copy_of(node, {0: Constant(ir.Tensor(table * (np.arange(50) != row)[:, None]))})
            )
        )
        for node, row in zip(model.model.graph, rows)
    ]
    with Runtime(Settings.of({})) as runtime:
        Driver(model, Recipe(check=True), runtime, report).do(
            Job(lambda: Proposal(patches)), Pass("test", "")
        )
    return report


@pytest.mark.parametrize(("row", "verdict"), [(None, "agree"), (1, "differ"), (49, "differ")])
def test_every_row_of_a_table_is_read(row, verdict):
    assert [item.verdict for item in tables_changed([row]).comparisons] == [verdict]


def test_group_of_patches_is_checked_in_one_session_for_each_side(monkeypatch):
    loads, run = [], Runtime.run
    monkeypatch.setattr(Runtime, "run", lambda *given: loads.append(1) or run(*given))
    assert len(tables_changed([None] * 5).rewrites) == 5 and len(loads) == 2


def test_group_of_patches_applies_together_or_not_at_all():
    report = tables_changed([None, 7, None])
    assert report.rewrites == [] and [c.verdict for c in report.comparisons] == ["agree", "differ"]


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


def test_converted_op_that_gives_sizes_is_checked():
    graph = """g (float[N, 4] x) => (int64[1, 2] y)
        { sizes = Shape(x) y = Unsqueeze<axes=[0]>(sizes) }"""
    report = normfold.optimize(parse(graph, opset=11), opset=13).report
    assert report.candidate.opset == 13
    assert [item.verdict for item in report.comparisons if item.scope == "rewrite"] == ["agree"]
