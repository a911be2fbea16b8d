"""What the corpus holds for each model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

Feeds = dict[str, np.ndarray]
Module = Any  # torch.nn.Module; frameworks are imported only where they are needed.
Net = tuple[Module, Feeds]


@dataclass
class Entry:
    model: onnx.ModelProto
    feeds: Feeds
    exporter: str
    norms: dict[str, int]
