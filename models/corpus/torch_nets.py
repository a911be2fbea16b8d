"""Small nets written here, for the norm placements that no pretrained model covers."""

from typing import Any

from models.corpus.entry import Module, Net
from models.corpus.exporting import randomised
from models.corpus.inputs import image


def densenet() -> Net:
    """Pre-activation blocks (Concat -> BN -> ReLU -> Conv) and a BN -> Linear -> BN head."""
    import torch
    from torch import nn

    def unit(width: int, out: int, kernel: int) -> Module:
        conv = nn.Conv2d(width, out, kernel, padding=kernel // 2, bias=False)
        return nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), conv)

    class Dense(nn.Sequential):
        def forward(self, x: Any) -> Any:
            return torch.cat([x, super().forward(x)], 1)

    layers = [nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)]
    for _ in range(3):
        layers += [Dense(unit(64 + 16 * i, 64, 1), unit(64, 16, 3)) for i in range(4)]
        layers += [unit(128, 64, 1), nn.AvgPool2d(2)]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(64), nn.Dropout(0.2)]
    layers += [nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10)]
    return randomised(nn.Sequential(*layers), {"x": image(8, 96, 96)})


def unet() -> Net:
    """Diffusion-style GroupNorm residual blocks, upsampled by ConvTranspose + BN."""
    import torch
    from torch import nn

    def unit(width: int, out: int) -> Module:
        return nn.Sequential(nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, out, 3, padding=1))

    class Residual(nn.Sequential):
        def forward(self, x: Any) -> Any:
            return x + super().forward(x)

    class Skip(nn.Sequential):
        def forward(self, x: Any) -> Any:
            return torch.cat([x, super().forward(x)], 1)

    def level(width: int, depth: int) -> Module:
        block = Residual(unit(width, width), unit(width, width))
        if depth == 0:
            return block
        down = nn.Conv2d(width, 2 * width, 3, 2, 1)
        up = nn.ConvTranspose2d(2 * width, width, 4, 2, 1, groups=depth)
        inner = Skip(down, level(2 * width, depth - 1), up, nn.BatchNorm2d(width), nn.ReLU())
        return nn.Sequential(block, inner, unit(2 * width, width))

    net = nn.Sequential(nn.Conv2d(4, 32, 3, padding=1), level(32, 2), unit(32, 4))
    return randomised(net, {"x": image(2, 64, 64, channels=4)})


def style(track: bool = False) -> Net:
    """A feed-forward style-transfer net; `track` makes InstanceNorm use running statistics."""
    from torch import nn

    def unit(width: int, out: int, kernel: int = 3, stride: int = 1) -> Module:
        conv = nn.Conv2d(width, out, kernel, stride, kernel // 2, padding_mode="reflect")
        return nn.Sequential(conv, nn.InstanceNorm2d(out, affine=True, track_running_stats=track))

    class Residual(nn.Sequential):
        def forward(self, x: Any) -> Any:
            return x + super().forward(x)

    layers = [unit(3, 32, 9), nn.ReLU(), unit(32, 64, 3, 2), nn.ReLU()]
    layers += [Residual(unit(64, 64), nn.ReLU(), unit(64, 64)) for _ in range(3)]
    layers += [nn.Upsample(scale_factor=2), unit(64, 32), nn.ReLU(), nn.Conv2d(32, 3, 9, padding=4)]
    return randomised(nn.Sequential(*layers), {"x": image(2, 96, 96)})
