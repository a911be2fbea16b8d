"""The CPU time of converting a model to float16 with checks, and of checking that result again."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.tables import print_table


def cpu_seconds(release: Path, *arguments: object) -> float:
    """Of normfold and its worker together."""
    start = os.times()
    command = [sys.executable, "-m", "normfold", *map(str, arguments), "-q"]
    subprocess.run(command, cwd=release, check=True)
    end = os.times()
    return end.children_user + end.children_system - start.children_user - start.children_system


def row(release: Path, model: Path) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        half = Path(folder, "half.onnx")
        converting = cpu_seconds(release, "optimize", model, "-o", half, "--precision", "float16")
        checking = cpu_seconds(release, "check", model, half, "--lossy")
    return [str(release), f"{converting:.0f} s", f"{checking:.0f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("releases", nargs="*", type=Path, default=[Path()], help="checkouts")
    arguments = parser.parse_args()
    rows = (row(release, arguments.model.resolve()) for release in arguments.releases)
    print_table(["checkout", "optimize --precision float16", "check --lossy"], rows)


if __name__ == "__main__":
    main()
