"""Plausible inputs, the same on every run."""

import numpy as np

from models.corpus.entry import Feeds

TEXT = (
    "Normalization layers rescale activations, "
    "and at inference time many of them can be folded away."
)
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def image(batch: int, height: int, width: int, channels: int = 3) -> np.ndarray:
    """Blocks of colour with fine grain, on the scale of a standardised photograph."""
    coarse = noise(batch, channels, height // 8, width // 8)
    return coarse.repeat(8, 2).repeat(8, 3) + 0.2 * noise(batch, channels, height, width)


def page(height: int, width: int) -> np.ndarray:
    """Lines of dark, letter-like strokes on white, in [-1, 1]."""
    ink = (noise(height // 4, width // 2) > 0.3).repeat(4, 0).repeat(2, 1)
    y, x = np.ogrid[:height, :width]
    ink &= (abs(y % 48 - 24) < 8) & (x % 12 < 9) & (x > 16) & (x < width - 16)
    return np.tile(np.where(ink, -1, 1).astype(np.float32), (1, 3, 1, 1))


def waveform(samples: int) -> np.ndarray:
    t = np.arange(samples, dtype=np.float32) / 16000
    return np.sin(2 * np.pi * 220 * t * (1 + t))[None] + 0.1 * noise(1, samples)


def tokens(repo: str, *keys: str) -> Feeds:
    from transformers import AutoTokenizer

    encoded = AutoTokenizer.from_pretrained(repo)([TEXT], return_tensors="np")
    return {key: encoded[key].astype(np.int64) for key in keys}


def random_ids(high: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1, high, (1, length), dtype=np.int64)
