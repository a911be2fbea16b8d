"""The forms of a net that are compared, and the processes that write them.

A form is named by its label. Any label that starts with `OURS` may go on with more of normfold's
flags. All but the reference compute in float16, with float32 inputs and outputs.
"""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.cuda import nets

REFERENCE, CONVERTER, OPTIMIZER, STANDARD, OURS = (
    "float32",
    "converter",
    "optimizer",
    "standard",
    "cuda",
)
PEERS = (CONVERTER, OPTIMIZER)
FORMS = (REFERENCE, *PEERS, STANDARD, OURS)
_FLAGS = {STANDARD: ["--simplify"], OURS: ["--target", "onnxruntime-cuda"]}


def is_ours(form: str) -> bool:
    return form.split()[0] == OURS


def applies(name: str, form: str) -> bool:
    return form != OPTIMIZER or bool(nets.NETS[name].kind)


def path_of(folder: Path, name: str, form: str) -> Path:
    if form == REFERENCE:
        return nets.source_of(folder, name)
    return folder / name / (re.sub(r"\W+", "_", form) + ".onnx")


def _failure_of(folder: Path, name: str, form: str) -> Path:
    return path_of(folder, name, form).with_suffix(".failed")


def why_absent(folder: Path, name: str, form: str) -> str:
    failure = _failure_of(folder, name, form)
    return failure.read_text("utf-8") if failure.exists() else "was not prepared"


def forget(folder: Path, name: str, form: str) -> None:
    path_of(folder, name, form).unlink(missing_ok=True)
    _failure_of(folder, name, form).unlink(missing_ok=True)


def _write_peer(source: Path, target: Path, form: str, kind: str) -> None:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel
    from onnxruntime.transformers.optimizer import optimize_model

    if form == CONVERTER:
        model = OnnxModel(convert_float_to_float16(onnx.load(source), keep_io_types=True))
    else:
        model = optimize_model(str(source), kind, opt_level=0, use_gpu=True)
        model.convert_float_to_float16(keep_io_types=True)
    unfinished = target.with_suffix(".part")
    model.save_model_to_file(str(unfinished))
    unfinished.replace(target)


def _command(folder: Path, name: str, form: str) -> list[str]:
    if form in (REFERENCE, *PEERS):
        return [sys.executable, "-m", "tools.cuda.forms", str(folder), name, form]
    label, *more = shlex.split(form)
    return [
        *(sys.executable, "-m", "normfold", "optimize", str(nets.source_of(folder, name))),
        *("-o", str(path_of(folder, name, form)), "--no-check", "--precision", "float16"),
        *("--inputs", str(nets.inputs_of(folder, name, "small")), *_FLAGS[label], *more),
    ]


def _write(folder: Path, name: str, form: str, patience: float) -> None:
    """In a process of its own, unless it is written already or has failed before."""
    path, failure = path_of(folder, name, form), _failure_of(folder, name, form)
    if path.exists() or failure.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    try:
        done = subprocess.run(
            _command(folder, name, form),
            capture_output=True,
            text=True,
            timeout=patience,
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        )
        said = done.stdout + done.stderr
        problem = f"exit {done.returncode}: {' '.join(said.split())[-300:]}"
        path.with_suffix(".log").write_text(said, "utf-8")
    except subprocess.TimeoutExpired:
        problem = f"takes over {patience:g} s to write"
    if not path.exists():
        failure.write_text(problem, "utf-8")
    outcome = "written" if path.exists() else problem
    print(f"{name}, {form}: {outcome} ({time.monotonic() - start:.0f} s)", flush=True)


def write_all(
    folder: Path, names: Sequence[str], forms: Sequence[str], processes: int, patience: float
) -> None:
    """Exports each net, and writes its other forms as soon as it is there."""

    def derive(name: str, form: str) -> None:
        exports[name].result()
        if nets.source_of(folder, name).exists():
            _write(folder, name, form, patience)

    with ThreadPoolExecutor(processes) as pool:
        exports = {name: pool.submit(_write, folder, name, REFERENCE, patience) for name in names}
        jobs = [
            pool.submit(derive, name, form)
            for form in reversed(forms)  # normfold takes longest, so it should not start last.
            for name in names
            if form != REFERENCE and applies(name, form)
        ]
    for job in (*exports.values(), *jobs):
        job.result()


def _write_here(folder: Path, name: str, form: str) -> None:
    if form == REFERENCE:
        nets.export(folder, name)
    else:
        source, target = nets.source_of(folder, name), path_of(folder, name, form)
        _write_peer(source, target, form, nets.NETS[name].kind)


if __name__ == "__main__":
    _write_here(Path(sys.argv[1]), *sys.argv[2:])
