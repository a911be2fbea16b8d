import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

import normfold
from normfold.passes.eval_mode.statistics import Moments
from normfold.runners.runtime import Session
from tests.cases import REGISTRY
from tests.helpers import PRIMITIVES, case_of, op_types, run
from tests.torch_models import HandWrittenBatchNorm, Residual, conv, exported, images, prepared

NORMS = {
    "tracked": nn.BatchNorm2d,
    "untracked": lambda width: nn.BatchNorm2d(width, track_running_stats=False),
    "primitives": HandWrittenBatchNorm,
}


def net(norm):
    blocks = (Residual(conv(8, 8), norm(8), nn.ReLU()) for _ in range(3))
    return nn.Sequential(conv(3, 8), norm(8), nn.ReLU(), *blocks, conv(8, 2))


@pytest.mark.parametrize(("exporter", "train"), [(12, True), (17, False), ("dynamo", False)])
@pytest.mark.parametrize("norm", NORMS)
def test_equals_one_training_pass_over_all_the_data(norm, exporter, train, tmp_path):
    module = prepared(net, NORMS[norm])
    model = exported(module, exporter, tmp_path, train=train)
    batches = [3 * images() + index / 16 for index in range(64)]
    (tmp_path / "data").mkdir()
    for index, batch in enumerate(batches):
        np.savez(tmp_path / "data" / f"{index}.npz", x=batch.numpy())
    result = normfold.optimize(model, calibrate=tmp_path / "data")
    assert result.report and not {*PRIMITIVES, "BatchNormalization"} & set(op_types(result.model))
    assert [drift.mean_shift is None for drift in result.report.drift] == [norm != "tracked"] * 4
    with torch.no_grad():
        expected = module.train()(torch.cat(batches)).numpy()
    actual = np.concatenate([run(result.model, x=batch.numpy())[0] for batch in batches])
    assert np.abs(actual - expected).max() < 1e-4


def chain(g):
    y = g.input("N", 4, 16, 16)
    for _ in range(6):
        y = g.Relu(g.bn(g.conv(y, 4, 4, (1, 1)), 4))
    return y


def stream(count):
    rng = np.random.default_rng(0)
    return ({"x": rng.normal(size=(8, 4, 16, 16)).astype(np.float32)} for _ in range(count))


def test_each_layer_runs_once_per_batch_and_memory_does_not_grow(monkeypatch):
    runs, run_session = [], Session.sample
    monkeypatch.setattr(
        Session, "sample", lambda *given: runs.append(len(given[1])) or run_session(*given)
    )
    peaks = []
    for count in (2, 2, 100):
        runs.clear()
        tracemalloc.start()
        normfold.optimize(case_of(chain).model, calibrate=stream(count), check=False)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert runs == [1] * 600
    assert peaks[2] < peaks[1] + 1_000_000  # The data is 3.3 MB.


def test_one_long_file_equals_its_batches(tmp_path):
    np.savez_compressed(tmp_path / "all.npz", x=np.concatenate([batch["x"] for batch in stream(9)]))
    model = case_of(chain).model
    results = (
        normfold.optimize(model, calibrate=data, check=False)
        for data in (stream(9), tmp_path / "all.npz")
    )
    assert normfold.check(*(result.model for result in results))


def test_moments_are_stable_at_a_large_mean():
    values, moments = np.random.default_rng(0).normal(1e9, 1, (1000, 3)), Moments()
    for batch in np.split(values, [1, 400, 400]):
        moments.add(batch, 1)
    np.testing.assert_allclose(moments.variance, values.var(0), rtol=1e-6)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": np.eye(3, 5, dtype=np.float32)}, "too little"),
        ({"x": np.ones((64, 5), np.float32)}, "one number throughout"),
        ({"x": np.full((64, 5), np.nan, np.float32)}, "NaN"),
        ({"y": np.ones((4, 4)), "z": np.ones((4, 4))}, "lacks the input"),
        ({"x": np.ones((64, 4), np.float32)}, "shape"),
    ],
)
def test_bad_data_is_refused_and_nothing_is_written(arrays, cause, tmp_path, cli):
    (tmp_path / "m.onnx").write_bytes(REGISTRY["bn_before_gemm"]().model.SerializeToString())
    np.savez(tmp_path / "data.npz", **arrays)
    status, output = cli("optimize", tmp_path / "m.onnx", "--calibrate", tmp_path / "data.npz")
    assert status == 2 and cause in output and not (tmp_path / "m.opt.onnx").exists()
