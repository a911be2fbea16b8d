"""Small nets with every kind of norm and rank, and with ops that a higher opset can cost."""

import io
import warnings
from collections.abc import Callable
from functools import partial

import onnx
import torch
from torch import nn
from torch.nn import functional

from normfold.options import Feeds

_C = 16
_CONVS = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}
_SHAPES = {2: (1, _C), 3: (1, _C, 10), 4: (1, _C, 6, 10), 5: (1, _C, 4, 6, 10)}
_BATCH_NORMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
_INSTANCE_NORMS = {3: nn.InstanceNorm1d, 4: nn.InstanceNorm2d, 5: nn.InstanceNorm3d}


class _Formula(nn.Module):
    """A function of the input and of some modules."""

    def __init__(self, function: Callable[..., torch.Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x, *self.parts)


class _ByHand(nn.Module):
    """A norm in primitives, with parameters of this shape."""

    def __init__(self, axes, shape, *, centred: bool = True, groups: int = 0) -> None:
        super().__init__()
        self.axes, self.centred, self.groups = axes, centred, groups
        self.gain, self.shift = (nn.Parameter(make(shape)) for make in (torch.ones, torch.zeros))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x.reshape(x.shape[0], self.groups, -1) if self.groups else x
        y = y - y.mean(self.axes, keepdim=True) if self.centred else y
        y = y / (y.pow(2).mean(self.axes, keepdim=True) + 1e-5).sqrt()
        y = (y.reshape(x.shape) if self.groups else y) * self.gain
        return y + self.shift if self.centred else y


_rms = partial(_ByHand, centred=False)


def _of_channels(rank: int, *middle: nn.Module) -> tuple[nn.Module, tuple[int, ...]]:
    layer = partial(_CONVS[rank], kernel_size=3, padding=1) if rank > 2 else nn.Linear
    return nn.Sequential(layer(_C, _C), *middle, nn.ReLU(), layer(_C, _C)), _SHAPES[rank]


def _of_rows(rank: int, *middle: nn.Module) -> tuple[nn.Module, tuple[int, ...]]:
    net = nn.Sequential(nn.Linear(_C, _C), *middle, nn.ReLU(), nn.Linear(_C, _C))
    return net, (1, *_SHAPES[rank][2:], _C)


def _per_channel(rank: int) -> tuple[int, ...]:
    return _C, *[1] * (rank - 2)


def _before_rms(function: Callable[[torch.Tensor], torch.Tensor], rank: int = 4):
    """RMSNormalization takes the highest opset."""
    head = _Formula(lambda x: function(x).transpose(1, -1))
    layers = _of_channels(rank)[0][0], head, nn.LazyLinear(_C), _rms(-1, _C), nn.Linear(_C, _C)
    return nn.Sequential(*layers), _SHAPES[rank]


def _modulated(x, norm, scale, shift):
    summary = x.mean(1, keepdim=True)
    return norm(x) * (1 + scale(summary)) + shift(summary)


def _warped(x):
    return functional.grid_sample(x, x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=False)


def _nets() -> dict[str, tuple[nn.Module, tuple[int, ...]]]:
    plain, dense = nn.LayerNorm(_C, elementwise_affine=False), partial(nn.Linear, _C, _C)
    lstm = _Formula(lambda x, cell: cell(x)[0], nn.LSTM(_C, _C, batch_first=True))
    nets = {
        "LayerNorm without parameters": _of_rows(3, plain),
        "LayerNorm without a bias": _of_rows(3, nn.LayerNorm(_C, bias=False)),
        "LayerNorm of two axes": _of_rows(3, nn.LayerNorm((10, _C))),
        "LayerNorm of an image": _of_channels(4, nn.LayerNorm(_SHAPES[4][1:])),
        "LayerNorm behind an LSTM": _of_rows(3, lstm, nn.LayerNorm(_C)),
        "adaLN": _of_rows(3, _Formula(_modulated, plain, dense(), dense())),
        "RMSNorm of two axes": _of_rows(3, _rms((-2, -1), (10, _C))),
        "GroupNorm of one group": _of_channels(4, nn.GroupNorm(1, _C)),
        "encoder layer": _of_rows(3, nn.TransformerEncoderLayer(_C, 2, 32, batch_first=True)),
        "hard swish": _before_rms(lambda x: x * functional.relu6(x + 3) / 6),
        "waves": _before_rms(lambda x: x.sin() + x.cos()),
        "Flatten": _before_rms(lambda x: x.flatten(1)),
        "pools": _before_rms(lambda x: functional.max_pool2d(x, 2) + functional.avg_pool2d(x, 2)),
        "Resize": _before_rms(lambda x: functional.interpolate(x, scale_factor=2.0)),
        "GridSample": _before_rms(_warped),
        "mean": _before_rms(lambda x: x.mean((2, 3))),
    }
    for rank in _SHAPES:
        vector = _per_channel(rank)
        nets[f"BatchNorm, rank {rank}"] = _of_channels(rank, _BATCH_NORMS[rank](_C))
        nets[f"BatchNorm behind a Tanh, rank {rank}"] = _of_channels(
            rank, nn.Tanh(), _BATCH_NORMS[rank](_C)
        )
        nets[f"LayerNorm, rank {rank}"] = _of_rows(rank, nn.LayerNorm(_C))
        nets[f"RMSNorm, rank {rank}"] = _of_rows(rank, _rms(-1, _C))
        nets[f"GroupNorm, rank {rank}"] = _of_channels(rank, nn.GroupNorm(4, _C))
        nets[f"GroupNorm by hand, rank {rank}"] = _of_channels(rank, _ByHand(2, vector, groups=4))
        if rank > 2:
            by_hand = _ByHand(tuple(range(2, rank)), vector)
            nets[f"InstanceNorm, rank {rank}"] = _of_channels(rank, _INSTANCE_NORMS[rank](_C))
            nets[f"InstanceNorm by hand, rank {rank}"] = _of_channels(rank, by_hand)
            nets[f"LayerNorm of channels, rank {rank}"] = _of_channels(rank, _ByHand(1, vector))
            nets[f"RMSNorm of channels, rank {rank}"] = _of_channels(rank, _rms(1, vector))
    return nets


def exported() -> dict[str, tuple[onnx.ModelProto, Feeds]]:
    """At opset 16, the last in which torch writes LayerNorm in primitives."""
    torch.manual_seed(0)
    found = {}
    for name, (net, shape) in _nets().items():
        x, file = torch.randn(shape), io.BytesIO()
        net(
            torch.randn(4, *shape[1:])
        )  # This gives each BatchNorm statistics, and a lazy layer its size.
        for parameter in net.parameters():
            parameter.data += torch.randn_like(parameter) / 8
        with warnings.catch_warnings(action="ignore"):
            options = {"opset_version": 16, "dynamo": False, "input_names": ["x"]}
            torch.onnx.export(net.eval(), (x,), file, **options)
        found[name] = onnx.load_from_string(file.getvalue()), {"x": x.numpy()}
    return found
