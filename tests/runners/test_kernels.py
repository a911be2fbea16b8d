"""A CPU runs the ops that only a GPU has kernels for, by their expansions."""

import numpy as np
import onnx
import pytest
import torch

import normfold
from normfold.ops.record import CHANNELS_LAST_DOMAIN
from tests.helpers import graph, noise

WEIGHTS = {"W": noise(8, 3, 3, 4) / 6, "b": noise(8), "g": 1 + noise(8, seed=1) / 9}
CONV = "com.microsoft.NhwcConv<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,1]>(x, W, b)"


def for_a_gpu(body, shape="n,6,5,4", **weights):
    model = graph(f"(float[{shape}] x) => (float[] y) {{ {body} }}", **WEIGHTS | weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


class Block(torch.nn.Module):
    def forward(self, x):
        w, b, g = map(torch.from_numpy, WEIGHTS.values())
        f = torch.nn.functional
        h = f.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), b, (2, 1), 1).tanh()
        return f.silu(f.group_norm(h, 2, g, b)).permute(0, 2, 3, 1)


@pytest.mark.parametrize(("epsilon", "verdict"), [(1e-5, "agree"), (1e-2, "differ")])
def test_cpu_judges_nhwc_conv_and_group_norm_and_says_how(epsilon, verdict):
    norm = f"com.microsoft.GroupNorm<groups=2, activation=1, epsilon={epsilon:.1e}>(t, g, b)"
    report = normfold.check(Block(), for_a_gpu(f"h = {CONV} t = Tanh(h) y = {norm}"))
    assert report.verdict == verdict and "expansions of GroupNorm, NhwcConv" in report.explanation


def test_bias_ops_of_a_diffusion_model():
    class Gated(torch.nn.Module):
        def forward(self, x):
            value, gate = (2 * x + 2 * torch.from_numpy(WEIGHTS["b"])).chunk(2, -1)
            return value * torch.nn.functional.gelu(gate)

    body = "h = com.microsoft.BiasAdd(x, b, x) y = com.microsoft.BiasSplitGelu(h, b)"
    assert normfold.check(Gated(), for_a_gpu(body, "n,5,8"))


@pytest.mark.parametrize(
    ("pool", "layer"),
    [
        ("MaxPool<kernel_shape=[3,2], strides=[2,1]>", torch.nn.MaxPool2d((3, 2), (2, 1))),
        (
            "AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>",
            torch.nn.AvgPool2d(3, 1, 1),
        ),
        ("GlobalAveragePool", torch.nn.AdaptiveAvgPool2d(1)),
    ],
)
def test_pools_with_the_channels_last(pool, layer):
    class Pooled(torch.nn.Module):
        def forward(self, x):
            return layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    model = for_a_gpu(f"y = {CHANNELS_LAST_DOMAIN}.{pool}(x)")
    model.opset_import.add(domain=CHANNELS_LAST_DOMAIN, version=17)
    assert normfold.check(Pooled(), model)


def test_faulty_layer_is_named_and_no_expansion_is_timed():
    good, bad = (for_a_gpu(f"h = {CONV} y = Tanh(h)", b=np.full(8, n)) for n in (0.1, 0.2))
    assert "differ at layer 'h'" in normfold.check(good, bad).explanation
    with pytest.raises(normfold.ParityError, match="NhwcConv"):
        normfold.bench(good, seconds=0.01)
