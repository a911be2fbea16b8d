"""The CPU target beside the peers that fuse attention, on the corpus's transformers.

Each cell is the speed-up over the original on one thread and on two; two runs differ by about
0.02. A long input is 4 × 256 tokens, or four times the audio. The last column is the share of the
time outside Conv, MatMul and attention kernels, for the best peer and then for the CPU target.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime as ort

import normfold
from models.corpus.catalog import built, inputs_of
from normfold.ops import table
from normfold.ops.record import Trait
from normfold.options import Feeds
from tools import peers
from tools.measure import measure
from tools.profile_norms import node_times
from tools.tables import print_table

# With the `model_type` of onnxruntime's transformer optimizer.
MODELS = {
    "minilm_ts14": "bert",
    "xenova_minilm": "bert",
    "xenova_minilm_int8": "bert",
    "t5_encoder_ts17": "t5",
    "wav2vec2_ts14": "bart",
    "whisper_encoder_ts14": "bart",
    "detr_ts14": "vit",
    "distilgpt2_ts14": "gpt2",
    "smollm2_dynamo": "gpt2",
    "smollm2_fp16_ts17": "gpt2",
    "gemma3_ts17": "gpt2",
    "qwen3_dynamo_raw": "gpt2",
}
PEERS = ("optimizer", "optimize_for_ort", "builder")
OURS = {"default": ["--no-check"], "CPU target": ["--no-check", "--target", "onnxruntime-cpu"]}
_HEAVY = table.names(Trait.LINEAR | Trait.ATTENTION)
_LONG = 4, 256  # The batch and the length of a long input of tokens.
_STEPS = {"1 on 32": (1, 32), "1 on 1,024": (1, 1024), "256 on 0": (256, 0)}
_WORKS = 0.1  # The error's norm over the output's. That is 20 dB, which leaves room for int8.


class Race(NamedTuple):
    """One model, its inputs by name, and the results of the tools that it does not take from it."""

    name: str
    source: Path
    kind: str
    inputs: dict[str, Feeds]
    given: dict[str, Path]


def of_the_corpus(name: str) -> Race:
    source = built(name)
    short = dict(np.load(inputs_of(source)))
    inputs = {"short": short}
    if all(
        isinstance(d, str) for item in ort.InferenceSession(source).get_inputs() for d in item.shape
    ):
        is_audio = any(array.dtype.kind == "f" for array in short.values())
        inputs["long"] = {
            key: np.tile(array, 4) if is_audio else np.resize(array, _LONG)
            for key, array in short.items()
        }
    return Race(name, source, MODELS[name], inputs, {})


def of_a_decoder(exported: Path, from_the_builder: Path) -> Race:
    rng, ports = np.random.default_rng(0), ort.InferenceSession(exported).get_inputs()

    def step(new: int, past: int) -> Feeds:
        caches = (port for port in ports if len(port.shape) == 4)
        return {
            "input_ids": rng.integers(1000, size=(1, new)),
            "attention_mask": np.ones((1, past + new), np.int64),
            "position_ids": np.arange(past, past + new)[None],
            **{
                p.name: rng.standard_normal((1, p.shape[1], past, p.shape[3]), "f4") for p in caches
            },
        }

    inputs = {label: step(*sizes) for label, sizes in _STEPS.items()}
    return Race("decoder", exported, "gpt2", inputs, {"builder": from_the_builder})


def results(race: Race, folder: Path) -> dict[str, Path]:
    paths = {tool: folder / f"{at}.onnx" for at, tool in enumerate((*PEERS[:2], *OURS))}
    for tool, path in paths.items():
        program, flags = ("normfold", OURS[tool]) if tool in OURS else (tool, [race.kind])
        measure(peers.command(program, race.source, path, *flags))
    return {"original": race.source} | paths | race.given


def _own(path: Path, feeds: Feeds) -> tuple[ort.InferenceSession, Feeds]:
    session = ort.InferenceSession(path)
    return session, {port.name: feeds[port.name] for port in session.get_inputs()}


def works(path: Path, source: Path, feeds: Feeds) -> bool:
    try:
        expected, actual = (
            s.run(None, own)[0] for s, own in (_own(p, feeds) for p in (source, path))
        )
    except Exception:  # onnxruntime's exceptions share no narrower base class.
        return False
    return bool(np.std(expected - actual, dtype=float) <= _WORKS * np.std(expected, dtype=float))


def share_outside(path: Path, feeds: Feeds, folder: Path) -> float:
    """Of the time in all nodes, that which is in no Conv, MatMul or attention kernel."""
    times = node_times(path, _own(path, feeds)[1], folder)
    light = (ms for (_, op_type), ms in times.items() if op_type not in _HEAVY)
    return sum(light) / sum(times.values())


def rows(race: Race, seconds: float, gains: list[float]) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        paths = results(race, Path(folder))
        for label, feeds in race.inputs.items():
            sound = {tool: p for tool, p in paths.items() if works(p, race.source, feeds)}
            report = normfold.bench(
                *sound.values(), inputs=feeds, threads=[1, 2], seconds=seconds, adapt=True
            )
            one, two = (
                dict(zip(sound, (t.speedup for t in report.timings if t.threads == count)))
                for count in (1, 2)
            )
            rivals = [tool for tool in sound if tool not in OURS]
            gains += (own.get("CPU target", 0) / max(map(own.get, rivals)) for own in (one, two))
            shares = (
                share_outside(sound[tool], feeds, Path(folder)) if tool in sound else np.nan
                for tool in (max(rivals, key=one.__getitem__), "CPU target")
            )
            cells = (
                f"{one[tool]:.2f} / {two[tool]:.2f}"
                if tool in sound
                else "fails"
                if tool in paths
                else ""
                for tool in (*PEERS, *OURS)
            )
            first = f"{report.timings[0].median_ms:.3g}"
            yield [f"{race.name}, {label}", first, *cells, " → ".join(f"{s:.0%}" for s in shares)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help="default: all")
    parser.add_argument("--seconds", type=float, default=6, help="of timing, for each figure")
    parser.add_argument(
        "--decoder",
        nargs=2,
        type=Path,
        metavar=("EXPORTED", "BUILT"),
        help="a decoder with its cache, from optimum and from onnxruntime-genai's builder",
    )
    arguments = parser.parse_args()
    ort.set_default_logger_severity(4)
    races = [of_the_corpus(name) for name in arguments.names or MODELS]
    races += [of_a_decoder(*arguments.decoder)] if arguments.decoder else []
    gains: list[float] = []
    header = ["Model, input", "ms", *PEERS, *OURS, "Share outside"]
    print_table(header, (row for race in races for row in rows(race, arguments.seconds, gains)))
    figures = (statistics.geometric_mean, statistics.median, min)
    print(
        "\nOver the best peer: mean {:.2f}, median {:.2f}, worst {:.2f}".format(
            *(f(gains) for f in figures)
        )
    )


if __name__ == "__main__":
    main()
