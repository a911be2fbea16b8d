"""Each corpus model on CUDA: whether its result agrees there, and how much faster it is."""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import normfold
from models.corpus.catalog import MODELS, built, inputs_of
from tools import lossy_pairs
from tools.tables import print_table

HEADER = ("Model", "optimize", "check", "Speed-up")


def in_float16(source: Path, folder: Path) -> Path:
    """By onnxruntime's converter, as most float16 files are made."""
    lossy_pairs.float16(source, folder / source.name, {})
    return folder / source.name


def trial(name: str, float16: bool, seconds: float, provider: str) -> tuple[str, str, float | None]:
    """The two verdicts, and the speed-up where both models run."""
    options = {"provider": provider, "inputs": inputs_of(built(name))}
    with tempfile.TemporaryDirectory() as folder:
        source = in_float16(built(name), Path(folder)) if float16 else built(name)
        path = Path(folder, "result.onnx")
        try:
            result = normfold.optimize(source, **options)
        except normfold.ParityError as error:
            return error.report.verdict, "", None
        result.save(path)
        checked = normfold.check(source, path, eval=True, **options)
        try:
            speedup = normfold.bench(source, path, seconds=seconds, **options).timings[1].speedup
        except normfold.ParityError:
            speedup = None
    return result.report.verdict, checked.verdict, speedup


def rows(names: list[str], float16: bool, seconds: float, provider: str) -> Iterator[list[str]]:
    speedups = []
    for name in names:
        *verdicts, speedup = trial(name, float16, seconds, provider)
        speedups += [speedup] if speedup else []
        yield [name, *verdicts, f"{speedup:.2f}×" if speedup else ""]
    yield ["Geometric mean", "", "", f"{statistics.geometric_mean(speedups or [1]):.3f}×"]
    yield ["Median", "", "", f"{statistics.median(speedups or [1]):.3f}×"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--float16", action="store_true", help="convert each model first")
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--provider", default="cuda")
    arguments = parser.parse_args()
    print_table(
        HEADER, rows(arguments.models, arguments.float16, arguments.seconds, arguments.provider)
    )
