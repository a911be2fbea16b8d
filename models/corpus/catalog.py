"""The corpus by name, and how to build it."""

import json
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from models.corpus.branched import BRANCHED, MERGED_BY_AUTHORS, MORE_BRANCHED
from models.corpus.entry import Entry
from models.corpus.exporting import dynamo, script
from models.corpus.other_frameworks import flax_mixed, keras_mixed
from models.corpus.overflowing import OVERFLOWING
from models.corpus.published import kokoro, paddle, piper, xenova_minilm
from models.corpus.torch_nets import densenet, style, unet
from models.corpus.transformers_nets import (
    convnext,
    detr,
    distilgpt2,
    minilm,
    mobilenetv2,
    resnet50,
    smollm2,
    t5_encoder,
    tiny_llm,
    wav2vec2,
    whisper_encoder,
)

FOLDER = Path(os.environ.get("NORMFOLD_CORPUS") or Path(__file__).parent.parent / "built")

MODELS: dict[str, Callable[[], Entry]] = {
    "densenet_ts13": script(densenet, 13, fold=False),
    "densenet_ts13_train": script(densenet, 13, fold=False, train=True),
    "densenet_dynamo_train": dynamo(densenet, optimize=False, train=True),
    "mobilenetv2_dynamo_raw": dynamo(mobilenetv2, optimize=False),
    "mobilenetv2_ts17_train": script(mobilenetv2, 17, fold=False, train=True),
    "unet_ts17": script(unet, 17, fold=False, dynamic=True),
    "unet_dynamo": dynamo(unet),
    "style_ts11": script(style, 11),
    "style_tracked_dynamo": dynamo(partial(style, track=True)),
    "convnext_ts13": script(convnext, 13),
    "gemma3_ts17": script(partial(tiny_llm, "gemma3_text"), 17, fold=False),
    "qwen3_dynamo_raw": dynamo(partial(tiny_llm, "qwen3"), optimize=False),
    "resnet50_ts11": script(resnet50, 11, fold=False),
    "detr_ts14": script(detr, 14),
    "minilm_ts14": script(minilm, 14, dynamic=True),
    "distilgpt2_ts14": script(distilgpt2, 14),
    "t5_encoder_ts17": script(t5_encoder, 17, dynamic=True),
    "smollm2_dynamo": dynamo(partial(smollm2, "float32")),
    "smollm2_fp16_ts17": script(partial(smollm2, "float16"), 17),
    "whisper_encoder_ts14": script(whisper_encoder, 14),
    "wav2vec2_ts14": script(wav2vec2, 14, dynamic=True),
    "xenova_minilm": partial(xenova_minilm, "onnx/model.onnx"),
    "xenova_minilm_int8": partial(xenova_minilm, "onnx/model_quantized.onnx"),
    "piper": piper,
    "kokoro": kokoro,
    "paddle_det": partial(paddle, "ch_PP-OCRv4_det", 320, 320, BN=3),
    "paddle_rec": partial(paddle, "ch_PP-OCRv4_rec", 48, 320, BN=6, LN=5),
    "paddle_cls": partial(paddle, "ch_ppocr_mobile_v2.0_cls", 48, 192, BN=35),
    "keras_tf2onnx": keras_mixed,
    "flax_jax2onnx": flax_mixed,
    **BRANCHED,
}
# These serve one study each, and are in no mean.
_FURTHER = OVERFLOWING | MORE_BRANCHED | MERGED_BY_AUTHORS


def built(name: str) -> Path:
    """The model's file, which is made first if it is not there. Its inputs lie beside it."""
    path = FOLDER / f"{name}.onnx"
    FOLDER.mkdir(parents=True, exist_ok=True)
    # Tests run in several processes, and one must not replace the file that another has read.
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            for file in (Path(__file__).parent / "prebuilt").glob(f"{name}.*"):
                shutil.copyfile(file, FOLDER / file.name)
        if not path.exists():
            _save((MODELS | _FURTHER)[name](), path)
    return path


def inputs_of(path: Path) -> Path:
    return path.with_suffix(".inputs.npz")


def _save(entry: Entry, path: Path) -> None:
    opset = next(o.version for o in entry.model.opset_import if o.domain in ("", "ai.onnx"))
    about = {"exporter": entry.exporter, "opset": opset, "norms": entry.norms}
    np.savez(inputs_of(path), **entry.feeds)
    path.with_suffix(".json").write_text(json.dumps(about) + "\n")
    unfinished = path.with_suffix(".part")
    unfinished.write_bytes(entry.model.SerializeToString())
    unfinished.replace(path)
