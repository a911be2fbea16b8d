"""A torch module as the reference."""

import pytest
import torch
from torch import nn

import normfold
from normfold.testing import assert_parity


class Cache:
    pass


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4), nn.ReLU(inplace=True))
        self.mix, self.head = nn.Linear(6, 6), nn.Linear(6, 6)
        self.drop = nn.Dropout()
        self.stem[1].running_mean += 0.3

    def forward(self, x):
        hidden = self.mix(self.drop(self.stem(x)))
        return {"hidden": hidden, "cache": Cache(), "steps": 3, "logits": self.head(hidden)}


class Exported(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        result = self.net(x)
        return result["logits"], result["hidden"]


def export(net, path, mode=torch.onnx.TrainingMode.EVAL):
    options = {"output_names": ["logits", "hidden"], "training": mode, "dynamo": False}
    options["do_constant_folding"] = mode == torch.onnx.TrainingMode.EVAL
    torch.onnx.export(Exported(net), (torch.zeros(2, 3, 6),), path, **options)
    return path


def test_outputs_match_by_name_and_other_objects_are_skipped(tmp_path):
    net = Net()
    assert assert_parity(net, export(net, tmp_path / "m.onnx"))


def test_eval_is_honoured(tmp_path):
    net = Net()
    net.stem[1].momentum = 0
    path = export(net, tmp_path / "m.onnx", torch.onnx.TrainingMode.TRAINING)
    assert normfold.check(net, path).verdict == "differ"
    assert assert_parity(net, path, eval=True)


@pytest.mark.parametrize("name", ["mix", "head"])
def test_first_submodule_that_differs_is_named(name, tmp_path):
    net = Net()
    path = export(net, tmp_path / "m.onnx")
    getattr(net, name).weight.data *= 1.05
    with pytest.raises(AssertionError, match=f"first submodule that differs is '{name}'"):
        assert_parity(net, path)


class ByLength(nn.Module):
    def forward(self, x):
        return x.tanh() * (2 if x.shape[1] > 100 else 1)


def test_branch_that_tracing_fixed_is_found(tmp_path):
    options = {"input_names": ["x"], "dynamic_axes": {"x": {1: "t"}}, "dynamo": False}
    torch.onnx.export(ByLength(), (torch.zeros(2, 6, 3),), tmp_path / "m.onnx", **options)
    assert normfold.check(ByLength(), tmp_path / "m.onnx").verdict == "differ"
    assert normfold.check(ByLength(), tmp_path / "m.onnx", shape={"x": (2, 9, 3)})
