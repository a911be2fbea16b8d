"""Make demo.onnx: a small untrained image classifier with three kinds of norm.

python -m models.make_demo
"""

from pathlib import Path

import torch
from torch import nn


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class Demo(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        stages = []
        for before, after in ((3, 16), (16, 32), (32, 32)):
            stages += [
                nn.Conv2d(before, after, 3, 2, 1, bias=False),
                nn.BatchNorm2d(after),
                nn.ReLU(),
            ]
        self.stem = nn.Sequential(*stages)
        self.blocks = nn.ModuleList(
            nn.Sequential(norm(32), nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))
            for norm in (nn.LayerNorm, nn.LayerNorm, RMSNorm)
        )
        self.head = nn.Sequential(nn.BatchNorm1d(32), nn.Linear(32, 10))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        tokens = self.stem(image).flatten(2).transpose(1, 2)
        for block in self.blocks:
            tokens = tokens + block(tokens)
        return self.head(tokens.mean(1))


def main() -> None:
    torch.manual_seed(0)
    demo, images = Demo(), torch.randn(8, 3, 64, 64)
    with torch.no_grad():
        for parameter in demo.parameters():
            parameter += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
        for _ in range(30):  # Gives the BatchNorms running statistics.
            demo(images)
    torch.onnx.export(
        demo.eval(),
        (images,),
        Path(__file__).with_name("demo.onnx"),
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=13,
        do_constant_folding=False,
        dynamo=False,
    )


if __name__ == "__main__":
    main()
