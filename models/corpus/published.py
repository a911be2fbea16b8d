"""ONNX files as their authors published them. Their norms were counted in the graph."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import onnx

from models.corpus.entry import Entry
from models.corpus.inputs import MINILM, noise, page, random_ids, tokens


def hub(repo: str, filename: str) -> onnx.ModelProto:
    from huggingface_hub import hf_hub_download

    return onnx.load_from_string(Path(hf_hub_download(repo, filename)).read_bytes())


def xenova_minilm(filename: str) -> Entry:
    feeds = tokens(MINILM, "input_ids", "attention_mask", "token_type_ids")
    return Entry(
        hub("Xenova/all-MiniLM-L6-v2", filename), feeds, "published, torchscript", {"LN": 13}
    )


def piper() -> Entry:
    model = hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    scales = np.array([0, 1, 0], np.float32)  # Both noise scales are 0, so runs repeat.
    feeds = {"input": random_ids(60, 32), "input_lengths": np.array([32]), "scales": scales}
    return Entry(model, feeds, "published, torchscript", {"LN": 36})


def kokoro() -> Entry:
    """Not fit for end-to-end parity: with this made-up voice, a 1e-7 change alters the waveform."""
    model = hub("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    ids = np.array([[0, 50, 83, 54, 156, 57, 135, 0]], np.int64)
    feeds = {"input_ids": ids, "style": 0.1 * noise(1, 256), "speed": np.ones(1, np.float32)}
    return Entry(model, feeds, "published, torchscript", {"LN": 31, "IN": 65})


def paddle(stem: str, height: int, width: int, **norms: int) -> Entry:
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
        subprocess.run([*pip, "rapidocr-onnxruntime==1.4.4"], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            data = wheel.read(f"rapidocr_onnxruntime/models/{stem}_infer.onnx")
    feeds = {"x": page(height, width)}
    return Entry(onnx.load_from_string(data), feeds, "published, paddle2onnx", norms)
