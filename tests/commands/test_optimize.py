import json

import numpy as np
import onnx
import onnxruntime
import pytest

import normfold
from normfold.passes import driver, weights
from tests.cases import REGISTRY
from tests.cases.builder import ints, standardize
from tests.helpers import DEMO, case_of, graph, noise, op_types, reasons


def test_proto_is_left_untouched():
    model = onnx.load(DEMO)
    assert normfold.optimize(model, check=False).model != model == onnx.load(DEMO)


def test_model_that_differs_as_a_whole_is_not_written(monkeypatch, tmp_path, cli):
    scaled = weights.scaled
    monkeypatch.setattr(
        weights, "scaled", lambda value, factor, facts: scaled(value, factor * 1.01, facts)
    )
    monkeypatch.setattr(driver.Driver, "_verify", lambda *_: None)
    status, output = cli("optimize", DEMO, tmp_path / "out.onnx", "--report", tmp_path / "r.json")
    assert status == 1 and "The models differ" in output
    assert [path.name for path in tmp_path.iterdir()] == ["r.json"]
    with pytest.raises(normfold.ParityError, match="The models differ"):
        normfold.optimize(DEMO)


def test_model_that_cannot_be_judged_is_written_unless_strict(tmp_path, cli):
    case = case_of(lambda g: g.Log(g.Neg(g.Exp(g.bn(g.conv(g.input("N", 3, 5, 5), 3, 4), 4)))))
    onnx.save(case.model, tmp_path / "m.onnx")
    assert cli("optimize", tmp_path / "m.onnx", "--strict")[0] == 3
    assert not (tmp_path / "m.opt.onnx").exists()
    status, output = cli("optimize", tmp_path / "m.onnx")
    assert status == 0 and "passed alone" in output and "NaN" in output
    assert "BatchNormalization" not in op_types(onnx.load(tmp_path / "m.opt.onnx"))


def test_bfloat16_is_fused_and_checked():
    case = REGISTRY["ln_pow_div"]()
    for tensor in case.model.graph.initializer:
        narrow = onnx.numpy_helper.to_array(tensor).astype("bfloat16")
        tensor.CopyFrom(onnx.numpy_helper.from_array(narrow, tensor.name))
    for info in (*case.model.graph.input, *case.model.graph.output):
        info.type.tensor_type.elem_type = onnx.TensorProto.BFLOAT16
    result = normfold.optimize(case.model)
    assert result.report and op_types(result.model) == ["LayerNormalization"]
    assert normfold.check(case.model, result.model, inputs={"x": np.float32(case.feeds[0]["x"])})


def test_inspect_lists_each_norm_and_changes_nothing(tmp_path, cli):
    onnx.save(REGISTRY["gn_decomposed_opset18"]().model, tmp_path / "m.onnx")
    status, output = cli("inspect", tmp_path / "m.onnx", "--target", "generic", "--json")
    (site,) = json.loads(output)["sites"]
    assert (site["kind"], site["axes"], site["groups"]) == ("GroupNorm", [1, 2, 3], 3)
    assert (site["dtype"], site["mode"], site["form"]) == ("float32", "eval", "GroupNormalization")
    assert (
        status == 0
        and site["epsilon"] == pytest.approx(1e-5)
        and len(list(tmp_path.iterdir())) == 1
    )


def test_inspect_groups_repeats(cli):
    _, output = cli("inspect", DEMO)
    assert output.count("fold into Conv") == 1 and "and 2 more" in output


def test_bench_reports_each_model_for_each_thread_count(cli, tmp_path):
    options = "--threads", 1, "--threads", 2, "--seconds", 0.05, "--shape", "batch=3"
    status, output = cli("bench", DEMO, DEMO, *options, "--report", tmp_path / "r.json")
    timings = normfold.read_report(tmp_path / "r.json").timings
    assert status == 0 and "speed-up" in output and [t.threads for t in timings] == [1, 1, 2, 2]
    for timing in timings:
        assert timing.shapes == {"image": [3, 3, 64, 64]} and timing.load_ms > 0
        assert timing.quartiles_ms[0] <= timing.median_ms <= timing.quartiles_ms[1]
        assert timing.within_noise or not timing.interval[0] < 1 < timing.interval[1]


def test_bench_runs_every_batch():
    model = graph("(float[n,4] x, int64[n] i) => (float[n,n] y) { y = Gather<axis=1>(x, i) }")
    batches = [{"x": noise(2, 4), "i": np.array([0, last])} for last in (1, 2, 3, 9)]
    report = normfold.bench(model, inputs=batches[:3], seconds=0.01)
    assert report.timings[0].runs % 3 == 0 and "all 3 batches" in report.notes[0]
    with pytest.raises(normfold.ParityError, match="out of data bounds"):
        normfold.bench(model, inputs=batches, seconds=0.01)


@pytest.mark.skipif(
    "AzureExecutionProvider" not in onnxruntime.get_available_providers(),
    reason="needs a provider that takes no node",
)
def test_bench_does_not_time_the_cpu_under_another_name(cli):
    status, output = cli("bench", DEMO, "--provider", "azure", "--seconds", 0.01)
    assert status == 3 and "the work ran on the CPU" in output and "median" not in output


@pytest.mark.parametrize(("offset", "left"), [(300, ["unstable-kernel"]), (0, [])])
def test_fusion_that_is_inaccurate_on_the_inputs_costs_only_its_site(offset, left):
    def group_norm(g, x):
        y = standardize(g, g.Reshape(x, ints(0, 2, -1)), (2,))
        return g.affine(g.Reshape(y, g.Shape(x)), 4, 1, 1)

    def build(g):
        x = g.Dropout(g.input("N", 4, "H", "W"), 0.5, np.array(True))
        y = g.Relu(group_norm(g, g.Conv(x, 0.25 + g.weight(4, 4, 1, 1) / 1e3)))
        return group_norm(g, g.Tanh(g.bn(g.conv(y, 4, 4), 4)))

    inputs = [{"x": noise(2, 4, 8, 8)}, {"x": offset + noise(2, 4, 8, 8)}]
    result = normfold.optimize(case_of(build).model, target="generic", inputs=inputs, strict=True)
    ops, sites = op_types(result.model), result.report.sites
    assert reasons(result)[:1] == left and ops.count("GroupNormalization") == 2 - len(left)
    kinds = sorted(site.kind for site in sites if site.kind != "Scale/shift")
    assert kinds == ["BatchNorm", "Dropout", "GroupNorm", "GroupNorm"]
    assert "BatchNormalization" not in ops and sum(result.report.mode_changes.values()) == 1
