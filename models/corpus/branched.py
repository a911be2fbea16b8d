"""Nets that train with parallel Conv + BatchNorm branches, before anyone merges those."""

import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import MagicMock

from models.corpus.entry import Entry, Net
from models.corpus.exporting import dynamo, randomised, script
from models.corpus.inputs import image


def import_timm() -> Any:
    """timm imports torchvision for its data pipeline, which building a model does not use."""
    stand_ins = {}
    if "timm" not in sys.modules and find_spec("torchvision") is None:
        import torch

        parts = ".ops .ops.misc .transforms .transforms.functional .datasets .models"
        names = ["", *parts.split(), ".models.feature_extraction"]
        stand_ins = {f"torchvision{name}": MagicMock() for name in names}
        stand_ins["torchvision.ops.misc"].FrozenBatchNorm2d = type("Frozen", (torch.nn.Module,), {})
    sys.modules.update(stand_ins)
    import timm

    for name in stand_ins:
        del sys.modules[name]
    return timm


def branched(name: str, merged: bool) -> Net:
    """If `merged`, by its authors' own code."""
    timm = import_timm()
    model = timm.create_model(name, num_classes=100)
    for key, parameter in model.named_parameters():
        if key.endswith("gamma"):  # Layer scales start near zero, which would hide a bad merge.
            parameter.data.uniform_(0.1, 0.5)
    model, _ = randomised(model, {"x": image(8, 224, 224)})
    model = timm.utils.reparameterize_model(model.eval()) if merged else model
    return model, {"x": image(1, 224, 224)}


_Exporter = Callable[[Callable[[], Net]], Callable[[], Entry]]
_IN_CORPUS: dict[str, tuple[str, _Exporter]] = {
    "repvgg_ts13": ("repvgg_a0", partial(script, opset=13, fold=False)),
    "mobileone_ts17": ("mobileone_s0", partial(script, opset=17)),
    "fastvit_ts17": ("fastvit_t8", partial(script, opset=17)),
    "repvit_dynamo": ("repvit_m0_9", dynamo),
}
_OTHERS: dict[str, tuple[str, _Exporter]] = {
    "repvgg_grouped_ts17": ("repvgg_b1g4", partial(script, opset=17)),
    "repghostnet_ts13": ("repghostnet_100", partial(script, opset=13, fold=False)),
    "fastvit_attention_ts17": ("fastvit_sa12", partial(script, opset=17)),
    "mobileone_s1_ts11": ("mobileone_s1", partial(script, opset=11)),
}


def _entries(
    nets: dict[str, tuple[str, _Exporter]], suffix: str = ""
) -> dict[str, Callable[[], Entry]]:
    return {
        key + suffix: export(partial(branched, name, bool(suffix)))
        for key, (name, export) in nets.items()
    }


BRANCHED, MORE_BRANCHED = _entries(_IN_CORPUS), _entries(_OTHERS)
MERGED_BY_AUTHORS = _entries(_IN_CORPUS | _OTHERS, "_merged")
