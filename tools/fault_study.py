"""Does `normfold check`, with no flags, catch seeded faults and pass correct rewrites?"""

import argparse
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import onnx

import normfold
from models.corpus.catalog import MODELS, built
from tools import faults, peers
from tools.measure import print_table

FAULTY = ("resnet50_ts11", "minilm_ts14", "smollm2_dynamo")
REWRITERS = {
    "normfold": ("normfold", "--no-check"),
    "normfold generic": ("normfold", "--no-check", "--target", "generic"),
    "onnxslim": ("onnxslim",),
    "onnxsim": ("onnxsim",),
}


def fault_rows() -> Iterator[list[str]]:
    for name in FAULTY:
        original = onnx.load(built(name))
        optimized = normfold.optimize(original, check=False).model
        row = [name]
        for fault in faults.FAULTS:
            model, layer = faults.with_fault(original, optimized, fault)
            report = normfold.check(built(name), model)
            first = next((c for c in report.comparisons if c.verdict == "differ"), None)
            if first is None:
                row.append("MISSED")
            else:
                row.append(f"{first.error:.1e}" if first.name == layer else "WRONG LAYER")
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
    parser.add_argument("names", nargs="*", default=list(MODELS), help="for the false alarms")
    parser.add_argument("--only", choices=("faults", "alarms"))
    parser.add_argument("--rewriter", action="append", choices=REWRITERS)
    arguments = parser.parse_args()
    if arguments.only != "alarms":
        print_table(["error at the faulty layer", *faults.FAULTS], fault_rows())
    if arguments.only != "faults":
        rewriters, tally = arguments.rewriter or list(REWRITERS), Counter[str]()
        print_table(["verdict", *rewriters], alarm_rows(arguments.names, rewriters, tally))
        print_table(["verdict", "models"], sorted(tally.items()))


if __name__ == "__main__":
    main()
