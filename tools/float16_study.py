"""Signal-to-noise in emulated float16: as exported, fused, and under each --precision."""

import argparse
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

import normfold
from models.corpus.catalog import built, inputs_of
from models.corpus.overflowing import OVERFLOWING, SMALL
from tests.cases.lowering import first_output, lowered, session, snr
from tools import lossy_pairs
from tools.tables import print_table

HEADER = (
    "Model",
    "As exported",
    "Norms fused",
    "onnxruntime's converter",
    "float16-safe",
    "float16",
    "Its size",
    "float16-safe in float32",
)
SUBJECTS = ("The old man", "My sister", "Our teacher", "A young doctor", "The president")
DEEDS = (
    "reads a book every night.",
    "bought a new house.",
    "is not at home today.",
    "likes coffee.",
)


def row(name: str, check: bool) -> list[str]:
    source = built(name)
    feeds, model = dict(np.load(inputs_of(source))), onnx.load(source)
    expected = first_output(model, feeds)

    def shown(candidate: onnx.ModelProto) -> str:
        ratio = snr(expected, first_output(candidate, feeds))
        return "NaN" if math.isinf(ratio) else "the same" if ratio > 299 else f"{ratio:.1f}"

    def result(**options: str) -> onnx.ModelProto:
        return normfold.optimize(source, check=check, **options).model

    cells = [name, shown(lowered(model)), shown(lowered(result()))]
    plain = plainly_converted(source, feeds)
    cells.append(shown(lowered(plain, everything=False)) if plain else "fails")
    safe, half = result(precision="float16-safe"), result(precision="float16")
    size = f"{half.ByteSize() / source.stat().st_size:.3f}"
    return [*cells, shown(lowered(safe)), shown(lowered(half, everything=False)), size, shown(safe)]


def plainly_converted(source: Path, feeds: dict[str, np.ndarray]) -> onnx.ModelProto | None:
    """By onnxruntime's converter; None if its result does not load."""
    with tempfile.TemporaryDirectory() as folder:
        lossy_pairs.float16(source, Path(folder, "half.onnx"), feeds)
        editable = ir.from_proto(onnx.load(Path(folder, "half.onnx")))
    try:
        editable.graph.sort()  # It appends its Casts at the end.
        session(lowered(model := ir.to_proto(editable), everything=False))
    except Exception:  # onnxruntime's exceptions share no narrower base class.
        return None
    return model


def translations(prepare: Callable[[Path], onnx.ModelProto]) -> Iterator[list[int]]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    encoder, decoder = (
        session(prepare(built(f"flan_t5_small_{part}"))) for part in ("encoder", "decoder")
    )
    for sentence in (f"{subject} {deed}" for subject in SUBJECTS for deed in DEEDS):
        text = tokenizer(f"translate English to German: {sentence}", return_tensors="np")
        (encoded,) = encoder.run(
            None, {name: text[name] for name in ("input_ids", "attention_mask")}
        )
        ids = [0]
        while ids[-1] != tokenizer.eos_token_id and len(ids) < 32:
            (logits,) = decoder.run(None, {"ids": np.array([ids]), "encoded": encoded})
            ids.append(int(logits[0, -1].argmax()))
        yield ids


def translation_rows() -> Iterator[list[object]]:
    expected = list(translations(onnx.load))
    for precision in ("float16-safe", "float16"):

        def prepare(path: Path, precision: str = precision) -> onnx.ModelProto:
            model = normfold.optimize(path, precision=precision, check=False).model
            return lowered(model, everything=precision == "float16-safe")

        yield [precision, sum(a == b for a, b in zip(expected, translations(prepare)))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(OVERFLOWING))
    parser.add_argument("--check", action="store_true", help="also run normfold's own checks")
    parser.add_argument("--translate", action="store_true", help="compare greedy tokens instead")
    arguments = parser.parse_args()
    if arguments.translate:
        print_table(["Precision", "Same tokens, of 20"], translation_rows())
    else:
        print_table(HEADER, (row(name, arguments.check) for name in arguments.models))
