"""The speed-up of each corpus model in onnxruntime and in OpenVINO, by the target."""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import normfold
from models.corpus.catalog import MODELS, built, inputs_of
from tools.tables import print_table

HEADER = ("Model", "onnxruntime", "OpenVINO, default target", "OpenVINO, its target")


def speedups(name: str, seconds: float) -> list[float | None]:
    """None where the runtime does not run the original."""
    source = built(name)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{target}.onnx") for target in ("onnxruntime", "openvino")]
        for path in paths:
            normfold.optimize(source, target=path.stem, check=False).save(path)
        options = {"inputs": inputs_of(source), "seconds": seconds, "threads": 1}
        timings = normfold.bench(source, paths[0], **options).timings[1:]
        try:
            timings += normfold.bench(source, *paths, provider="openvino", **options).timings[1:]
        except normfold.ParityError:
            return [timings[0].speedup, None, None]
    return [timing.speedup for timing in timings]


def rows(names: list[str], seconds: float) -> Iterator[list[str]]:
    table = []
    for name in names:
        table.append(speedups(name, seconds))
        yield [name, *(f"{value:.2f}×" if value else "" for value in table[-1])]
    columns = [list(filter(None, column)) or [1] for column in zip(*table)]
    yield ["Geometric mean", *(f"{statistics.geometric_mean(item):.3f}×" for item in columns)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    endless = {"piper", "kokoro"}  # OpenVINO 2026.5 does not finish timing their originals.
    parser.add_argument("models", nargs="*", default=[n for n in MODELS if n not in endless])
    parser.add_argument("--seconds", type=float, default=3)
    arguments = parser.parse_args()
    print_table(HEADER, rows(arguments.models, arguments.seconds))
