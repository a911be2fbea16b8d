"""Does `normfold check`, with no flags, catch seeded faults and pass correct rewrites?

With `--only lossy` it converts models with onnxruntime's tools, and breaks the middle layer of
each: a weight's scale × 1.5, or in float16 a weight × 1.02.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

import normfold
from models.corpus.catalog import MODELS, built, inputs_of
from tools import faults, faults_elsewhere, lossy_pairs, peers
from tools.tables import print_table

FAULTY = ("resnet50_ts11", "minilm_ts14", "smollm2_dynamo")
FAULTY_ELSEWHERE = (
    "paddle_cls",
    "paddle_det",
    "unet_ts17",
    "mobilenetv2_dynamo_raw",
    "minilm_ts14",
    "t5_encoder_ts17",
    "gemma3_ts17",
)
REWRITERS = {
    "normfold": ("normfold", "--no-check"),
    "normfold --simplify": ("normfold", "--no-check", "--simplify"),
    "normfold generic": ("normfold", "--no-check", "--target", "generic"),
    "normfold for the CPU": ("normfold", "--no-check", "--target", "onnxruntime-cpu"),
    "normfold for CUDA": ("normfold", "--no-check", "--target", "onnxruntime-cuda"),
    "onnxslim": ("onnxslim",),
    "onnxsim": ("onnxsim",),
}
RIGHT = {
    "faults in norms: named",
    "faults outside norms: differ",
    "healthy conversions: agree",
    "broken conversions: differ",
    *(f"{label}: agree" for label in REWRITERS),
}


def _opset(name: str) -> int:
    return json.loads(built(name).with_suffix(".json").read_bytes())["opset"]


def fault_rows(names: list[str], tally: Counter[str]) -> Iterator[list[str]]:
    for name in filter(names.__contains__, FAULTY):
        original = onnx.load(built(name))
        optimized = normfold.optimize(original, check=False).model
        row = [name]
        for fault in faults.FAULTS:
            model, layer = faults.with_fault(original, optimized, fault)
            report = normfold.check(built(name), model)
            first = next((c for c in report.comparisons if c.verdict == "differ"), None)
            is_named = first is not None and first.name == layer
            tally[f"faults in norms: {'named' if is_named else 'not named'}"] += 1
            row.append(f"{first.error:.1e}" if is_named else "WRONG LAYER" if first else "MISSED")
        yield row


def elsewhere_rows(names: list[str], tally: Counter[str]) -> Iterator[list[str]]:
    for name in filter(names.__contains__, FAULTY_ELSEWHERE):
        optimized = normfold.optimize(built(name), check=False).model
        for fault, model in faults_elsewhere.faulty_copies(optimized):
            report = normfold.check(built(name), model)
            tally[f"faults outside norms: {report.verdict}"] += 1
            yield [name, fault, report.verdict, report.explanation[:120]]


def lossy_rows(words: list[str], tally: Counter[str]) -> Iterator[list[str]]:
    """Each is converted after normfold has fused its norms, and held to the original."""
    for name, form in lossy_pairs.PAIRS:
        if name not in words:
            continue
        row, inputs = [name, form], inputs_of(built(name))
        with tempfile.TemporaryDirectory() as folder:
            source, converted = Path(folder, "source.onnx"), Path(folder, "converted.onnx")
            normfold.optimize(
                built(name), opset=17 if _opset(name) < 17 else "keep", check=False
            ).save(source)
            lossy_pairs.CONVERTERS[form](source, converted, dict(np.load(inputs)))
            for state, model in (
                ("healthy", converted),
                ("broken", lossy_pairs.broken(onnx.load(converted))),
            ):
                report = normfold.check(built(name), model, lossy=True, inputs=inputs)
                tally[f"{state} conversions: {report.verdict}"] += 1
                failed = [item for item in report.losses if item.verdict != "agree"]
                worst = min(failed or report.losses, key=lambda item: item.snr, default=None)
                output = report.fidelity[0].snr if report.fidelity else None
                facts = f"{worst.snr:.1f} {worst.cause}" if worst else report.explanation
                row += [
                    report.verdict + f" in {len(failed)}" * bool(failed),
                    facts,
                    f"{output or 0:.1f}",
                ]
        yield row


def alarm_rows(names: list[str], rewriters: list[str], tally: Counter[str]) -> Iterator[list[str]]:
    for name in names:
        row, source = [name], built(name)
        for label in rewriters:
            with tempfile.TemporaryDirectory() as folder:
                tool, *flags = REWRITERS[label]
                output = Path(folder, "model.onnx")
                subprocess.run(peers.command(tool, source, output, *flags), capture_output=True)
                report = (
                    normfold.check(source, output, eval="train" in name)
                    if output.exists()
                    else None
                )
            verdict = "no output" if report is None else report.verdict.value
            tally[f"{label}: {verdict}"] += 1
            row.append(verdict if report is None or report else report.explanation)
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[name for name in MODELS if name != "kokoro"])
    parser.add_argument("--only", choices=("faults", "elsewhere", "lossy", "alarms"))
    parser.add_argument("--rewriter", action="append", choices=REWRITERS)
    arguments = parser.parse_args()
    tally = Counter[str]()
    if arguments.only in (None, "faults"):
        print_table(
            ["error at the faulty layer", *faults.FAULTS], fault_rows(arguments.names, tally)
        )
    if arguments.only in (None, "elsewhere"):
        print_table(
            ["model", "fault", "verdict", "message"], elsewhere_rows(arguments.names, tally)
        )
    if arguments.only in (None, "lossy"):
        figures = ["worst layer, dB", "output, dB"]
        header = ["model", "format", "healthy", *figures, "broken", *figures]
        print_table(header, lossy_rows(arguments.names, tally))
    if arguments.only in (None, "alarms"):
        rewriters = arguments.rewriter or list(REWRITERS)
        print_table(["verdict", *rewriters], alarm_rows(arguments.names, rewriters, tally))
    print_table(["verdict", "count"], sorted(tally.items()))
    if wrong := sorted(tally.keys() - RIGHT):
        sys.exit(f"Wrong verdicts: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
