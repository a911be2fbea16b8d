"""Prepare torch modules, and export them with either exporter."""

import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import onnx

from models.corpus.entry import Entry, Feeds, Module, Net


def norm_kind(module: Module) -> str | None:
    name = type(module).__name__
    kinds = {
        "FrozenBatchNorm": "FrozenBN", "BatchNorm": "BN", "InstanceNorm": "IN",
        "GroupNorm": "GN", "RMSNorm": "RMS", "T5LayerNorm": "RMS", "LayerNorm": "LN",
    }  # fmt: skip
    if any(module.children()):
        return None
    return next((kind for key, kind in kinds.items() if key in name), None)


def tensors(feeds: Feeds) -> tuple[Any, ...]:
    import torch

    return tuple(torch.from_numpy(value) for value in feeds.values())


def count_norms(net: Module, feeds: Feeds) -> dict[str, int]:
    """Count the normalization layers that one forward pass executes."""
    calls: list[str] = []
    hooks = [
        module.register_forward_hook(lambda *_, kind=kind: calls.append(kind))
        for module in net.modules()
        if (kind := norm_kind(module))
    ]
    net(*tensors(feeds))
    for hook in hooks:
        hook.remove()
    return dict(Counter(calls))


def randomised(net: Module, feeds: Feeds) -> Net:
    """Give an untrained net non-trivial norm parameters and plausible running statistics."""
    import torch

    with torch.no_grad():
        for module in filter(norm_kind, net.modules()):
            for parameter in module.parameters():
                parameter.add_(0.2 * torch.randn_like(parameter))
            module.momentum = 1.0
        net.train()(*tensors(feeds))
        for module in filter(norm_kind, net.modules()):
            module.momentum = 0.1
            if getattr(module, "running_var", None) is not None:
                module.running_var.mul_(1 + 0.5 * torch.rand_like(module.running_var))
    return net, feeds


def wrap(model: Module, feeds: Feeds, *outputs: str, **options: Any) -> Net:
    """Adapt a transformers model to positional inputs and plain tensor outputs."""
    import torch

    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: Any) -> tuple[Any, ...]:
            result = self.model(**dict(zip(feeds, inputs)), **options)
            return tuple(result[name] for name in outputs)

    return Positional(), feeds


def export(make: Callable[[], Net], label: str, train: bool = False, **options: Any) -> Entry:
    import torch

    torch.manual_seed(0)
    net, feeds = make()
    norms = count_norms(net.eval(), feeds)
    if not options["dynamo"]:
        modes = torch.onnx.TrainingMode
        options["training"] = modes.TRAINING if train else modes.EVAL
        if options.pop("dynamic"):
            first = next(iter(feeds.values()))
            options["dynamic_axes"] = {
                name: {
                    axis: f"dim{axis}" if x.shape[axis] == first.shape[axis] else f"{name}{axis}"
                    for axis in ((0, 2, 3) if x.ndim == 4 else (0, 1))
                }
                for name, x in feeds.items()
            }
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.onnx"
        torch.onnx.export(
            net.train(train), tensors(feeds), path, input_names=list(feeds), **options
        )
        return Entry(onnx.load(path), feeds, label + (", train mode" if train else ""), norms)


def script(
    make: Callable[[], Net],
    opset: int,
    fold: bool = True,
    train: bool = False,
    dynamic: bool = False,
) -> Callable[[], Entry]:
    label = "torchscript" + ("" if fold else ", no folding") + (", dynamic axes" if dynamic else "")
    options = {"opset_version": opset, "do_constant_folding": fold, "dynamic": dynamic}
    return partial(export, make, label, train, dynamo=False, **options)


def dynamo(
    make: Callable[[], Net], optimize: bool = True, train: bool = False
) -> Callable[[], Entry]:
    label = "dynamo" + ("" if optimize else ", optimize=False")
    return partial(export, make, label, train, dynamo=True, optimize=optimize, verbose=False)
