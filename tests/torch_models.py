"""Real torch modules, and both exporters."""

import warnings

import onnx
import torch
from torch import nn

from models.make_demo import RMSNorm


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Tokens(nn.Module):
    def forward(self, x):
        return x.flatten(2).transpose(1, 2)


class ChannelsFirstNorm(nn.LayerNorm):
    def forward(self, x):
        variance, mean = torch.var_mean(x, 1, correction=0, keepdim=True)
        return (
            self.weight[:, None, None] * (x - mean) / (variance + self.eps).sqrt()
            + self.bias[:, None, None]
        )


class UnbiasedNorm(nn.LayerNorm):
    def forward(self, x):
        return (
            (x - x.mean(-1, keepdim=True))
            * torch.rsqrt(x.var(-1, keepdim=True) + self.eps)
            * self.weight
        )


class HandWrittenBatchNorm(nn.LayerNorm):
    def forward(self, x):
        c = x - x.mean((0, 2, 3), keepdim=True)
        z = c / (c.square().mean((0, 2, 3), keepdim=True) + self.eps).sqrt()
        return z * self.weight[:, None, None] + self.bias[:, None, None]


class DropPath(nn.Module):
    def __init__(self, by_floor):
        super().__init__()
        self.by_floor = by_floor

    def forward(self, x):
        if not self.training:
            return x
        shape = (x.shape[0], 1, 1, 1)
        if self.by_floor:
            return x.div(0.8) * (0.8 + torch.rand(shape)).floor()
        return x * x.new_empty(shape).bernoulli_(0.8).div_(0.8)


def conv(before, after, **options):
    return nn.Conv2d(before, after, 3, padding=1, **options)


def every_norm():
    return nn.Sequential(
        *(
            conv(3, 8),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            conv(8, 8, groups=8),
            nn.GroupNorm(2, 8),
            nn.SiLU(),
        ),
        *(
            nn.ConvTranspose2d(8, 6, 2, 2),
            nn.BatchNorm2d(6),
            nn.Tanh(),
            ChannelsFirstNorm(6),
            nn.Tanh(),
        ),
        *(
            nn.utils.parametrizations.weight_norm(conv(6, 12)),
            nn.InstanceNorm2d(12, affine=True),
            Tokens(),
        ),
        *(
            Residual(norm(12), nn.Linear(12, 12), nn.GELU())
            for norm in (nn.LayerNorm, RMSNorm, UnbiasedNorm)
        ),
    )


def regularized(*extra):
    return nn.Sequential(
        *(conv(3, 8), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.3), *extra),
        *(
            Residual(conv(8, 8), nn.BatchNorm2d(8), DropPath(by_floor))
            for by_floor in (False, True)
        ),
        *(
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
            nn.Linear(32, 6),
            nn.Dropout(0.5),
            nn.BatchNorm1d(6),
        ),
    )


def prepared(make, *arguments):
    """With parameters and running statistics that are not the neutral ones."""
    torch.manual_seed(0)
    module = make(*arguments)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.3 * torch.randn_like(parameter) * (parameter.ndim == 1)
        for _ in range(3):
            module.train()(images())
    return module


def images(count=4):
    return torch.randn(count, 3, 8, 8) + 0.5


def exported(module, exporter, folder, *, train=False, **options):
    """`exporter` is "dynamo", or the opset for the TorchScript exporter."""
    path = folder / "exported.onnx"
    if exporter == "dynamo":
        options = {"optimize": False, "verbose": False, "external_data": False} | options
    else:
        mode = torch.onnx.TrainingMode.TRAINING if train else torch.onnx.TrainingMode.EVAL
        options |= {
            "dynamo": False,
            "opset_version": exporter,
            "training": mode,
            "do_constant_folding": False,
        }
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.train(train), (images(),), path, input_names=["x"], **options)
    return onnx.load(path)
