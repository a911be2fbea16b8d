"""Full-size nets with random weights, each with a small input (one request) and a large one.

They need torch and transformers; the vision nets need timm, and three need diffusers.
"""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from models.corpus import torch_nets
from models.corpus.branched import import_timm
from models.corpus.entry import Feeds, Module
from models.corpus.exporting import norm_kind, randomised, tensors, wrap
from models.corpus.inputs import image, noise

SIZES = ("small", "large")
_VOCABULARY = 4000  # Small, to keep the files small. Only a Gather sees it.
_Built = tuple[Module, list[Feeds]]


class Net(NamedTuple):
    """`kind` is the `model_type` of onnxruntime's transformer optimizer, if any fits."""

    build: Callable[[], _Built]
    opset: int = 17
    kind: str = ""


def _images(side: int, batch: int) -> list[Feeds]:
    return [{"x": image(count, side, side)} for count in (1, batch)]


def _shake(module: Module) -> None:
    import torch

    for parameter in module.parameters():
        parameter.data.add_(0.2 * torch.randn_like(parameter))


def _vision(name: str) -> _Built:
    net = import_timm().create_model(name, num_classes=100)
    for key, parameter in net.named_parameters():
        if key.endswith(
            "gamma"
        ):  # Layer scales start near zero, which would hide a block's errors.
            parameter.data.uniform_(0.1, 0.5)
    for module in net.modules():
        # `randomised` passes over a BatchNorm that holds its activation.
        if hasattr(module, "running_var") and not norm_kind(module):
            _shake(module)
            module.momentum = 1.0
    return randomised(net, {"x": image(32, 224, 224)})[0], _images(224, 32)


def _language(kind: str, shapes: list[tuple[int, int]], **sizes: int) -> _Built:
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(kind, vocab_size=_VOCABULARY, pad_token_id=0, **sizes)
    net = AutoModel.from_config(config, attn_implementation="eager")
    texts = [np.random.default_rng(0).integers(1, _VOCABULARY, shape) for shape in shapes]
    feeds = [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in texts]
    options = {"use_cache": False} if hasattr(config, "use_cache") else {}
    return randomised(*wrap(net, feeds[0], "last_hidden_state", **options))[0], feeds


def _decoder(kind: str, width: int, inner: int, layers: int, **heads: int) -> _Built:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return _language(kind, [(1, 16), (8, 512)], **sizes, **heads)


def _diffuser(net: Module, call: Callable[..., Any]) -> Module:
    """With positional inputs, a plain output, and norms that are not the identity."""
    import torch

    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = net

        def forward(self, *inputs: Any) -> Any:
            return call(*inputs)

    for module in filter(norm_kind, net.modules()):
        _shake(module)
    return Positional()


def _latents(batch: int, side: int) -> Feeds:
    return {"x": image(batch, side, side, 4), "t": np.full(batch, 500, np.float32)}


def _vae_decoder() -> _Built:
    """Stable Diffusion's, to 256×256 and to 512×512."""
    from diffusers.models.autoencoders.vae import Decoder

    net = Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512), layers_per_block=2)
    return _diffuser(net, net.forward), [{"z": image(1, side, side, 4)} for side in (32, 64)]


def _diffusion_unet() -> _Built:
    """The first two levels of Stable Diffusion 1.5."""
    from diffusers import UNet2DConditionModel

    net = UNet2DConditionModel(
        block_out_channels=(320, 640),
        layers_per_block=1,
        cross_attention_dim=768,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )
    feeds = [_latents(batch, 64) | {"text": noise(batch, 77, 768)} for batch in (2, 8)]
    return _diffuser(net, lambda *inputs: net(*inputs).sample), feeds


def _dit() -> _Built:
    from diffusers import DiTTransformer2DModel

    net = DiTTransformer2DModel(
        num_attention_heads=12, attention_head_dim=64, num_layers=6, out_channels=4
    )
    feeds = [_latents(batch, 32) | {"y": np.arange(batch)[:, None]} for batch in (2, 32)]
    return _diffuser(net, lambda x, t, y: net(x, t, y[:, 0]).sample), feeds


def _restorer() -> _Built:
    """Blocks in NAFNet's manner, whose LayerNorm over the C of NCHW is written by hand."""
    import torch
    from torch import nn

    class ChannelLayerNorm(nn.Module):
        def __init__(self, width: int) -> None:
            super().__init__()
            self.weight = nn.Parameter(torch.ones(width, 1, 1))
            self.bias = nn.Parameter(torch.zeros(width, 1, 1))

        def forward(self, x: Any) -> Any:
            centred = x - x.mean(1, keepdim=True)
            deviation = (centred.pow(2).mean(1, keepdim=True) + 1e-6).sqrt()
            return self.weight * (centred / deviation) + self.bias

    class Gated(nn.Module):
        def __init__(self, width: int, is_spatial: bool) -> None:
            super().__init__()
            wide = 2 * width
            mixing = [nn.Conv2d(wide, wide, 3, padding=1, groups=wide)] if is_spatial else []
            self.first = nn.Sequential(ChannelLayerNorm(width), nn.Conv2d(width, wide, 1), *mixing)
            self.last = nn.Conv2d(width, width, 1)

        def forward(self, x: Any) -> Any:
            value, gate = self.first(x).chunk(2, 1)
            return x + self.last(value * gate)

    layers: list[Module] = [nn.Conv2d(3, 32, 3, padding=1)]
    for width in (32, 64, 128):
        layers += [Gated(width, is_spatial) for is_spatial in (True, False) * 3]
        layers.append(nn.Conv2d(width, 2 * width, 2, 2))
    return randomised(nn.Sequential(*layers), {"x": image(1, 64, 64)})[0], _images(256, 8)


def _heads(queries: int, keys: int, size: int) -> dict[str, int]:
    return {"num_attention_heads": queries, "num_key_value_heads": keys, "head_dim": size}


# Those with depthwise Convs come first: cuDNN compiles for them while the others are timed.
NETS = {
    "mobileone": Net(partial(_vision, "mobileone_s0")),
    "fastvit": Net(partial(_vision, "fastvit_t8")),
    "convnext": Net(partial(_vision, "convnext_tiny"), 14, "vit"),
    "restorer": Net(_restorer),
    "resnet50": Net(partial(_vision, "resnet50")),
    "densenet121": Net(partial(_vision, "densenet121")),
    "resnet50_gn": Net(partial(_vision, "resnet50_gn"), kind="vae"),
    "repvgg": Net(partial(_vision, "repvgg_a0")),
    "levit": Net(partial(_vision, "levit_128s")),
    "style": Net(lambda: (torch_nets.style()[0], _images(512, 4))),
    "vae_decoder": Net(_vae_decoder, kind="vae"),
    "diffusion_unet": Net(_diffusion_unet, kind="unet"),
    "dit": Net(_dit, kind="mmdit"),
    "vit": Net(partial(_vision, "vit_small_patch16_224"), 14, "vit"),
    "bert": Net(partial(_language, "bert", [(1, 128), (32, 128)]), 14, "bert"),
    "gpt2": Net(partial(_language, "gpt2", [(1, 16), (8, 512)]), 14, "gpt2"),
    "llama": Net(partial(_decoder, "llama", 576, 1536, 15, **_heads(9, 3, 64)), kind="gpt2"),
    "qwen3": Net(partial(_decoder, "qwen3", 1024, 3072, 6, **_heads(16, 8, 128)), kind="gpt2"),
    "gemma3": Net(partial(_decoder, "gemma3_text", 640, 2048, 9, **_heads(4, 1, 256)), kind="gpt2"),
}


def source_of(folder: Path, name: str) -> Path:
    return folder / f"{name}.onnx"


def inputs_of(folder: Path, name: str, size: str) -> Path:
    return folder / f"{name}.{size}.npz"


def export(folder: Path, name: str) -> None:
    """Writes the inputs, and last the model. The axes in which the inputs differ are dynamic."""
    import torch

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    net, (small, large) = NETS[name].build()
    for size, feeds in zip(SIZES, (small, large)):
        np.savez(inputs_of(folder, name, size), **feeds)
    dynamic = {
        key: {axis: f"d{axis}" for axis in range(x.ndim) if x.shape[axis] != large[key].shape[axis]}
        for key, x in small.items()
    }
    unfinished = folder / f"{name}.part"
    with torch.no_grad():
        torch.onnx.export(
            net.eval(),
            tensors(small),
            unfinished,
            input_names=list(small),
            dynamic_axes=dynamic,
            opset_version=NETS[name].opset,
            dynamo=False,
        )
    unfinished.replace(source_of(folder, name))
