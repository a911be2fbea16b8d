import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import normfold
from normfold.cli import progress
from tests.cases import REGISTRY
from tests.helpers import DEMO, command


def imported_by(*arguments):
    line = [sys.executable, "-X", "importtime", "-m", "normfold", *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    return {entry.split("|")[-1].strip() for entry in done.stderr.splitlines()}, done.stdout


def test_help_has_examples_and_imports_nothing_heavy():
    modules, output = imported_by("optimize", "--help")
    assert "normfold optimize model.onnx" in output and not modules & {"numpy", "onnx", "rich"}


def test_default_output_lies_beside_the_model_and_torch_is_not_needed(tmp_path):
    modules, output = imported_by("optimize", shutil.copy(DEMO, tmp_path))
    assert (tmp_path / "demo.opt.onnx").exists() and "The models agree" in output
    assert "onnx" in modules and not modules & {"torch", "onnxscript"}


def test_version_and_quiet(cli, tmp_path):
    assert cli("--version") == (0, f"normfold {normfold.__version__}\n")
    assert cli("optimize", DEMO, "--quiet", tmp_path / "out.onnx") == (0, "")


@pytest.mark.parametrize(
    "flags",
    [
        "--skip all",
        "--opset 3",
        "--opset new",
        "--target tpu",
        "--strict --no-check",
        "--seed -1",
        "--custom-ops none.so",
        f"--custom-ops {DEMO}",
        "a b",
        "--fast",
    ],
)
def test_bad_usage_is_one_line(flags, cli, tmp_path):
    status, output = cli("optimize", DEMO, "-o", tmp_path / "out.onnx", *flags.split())
    assert status == 2 and output.startswith("normfold: error: ") and output.count("\n") == 1


@pytest.mark.parametrize("output", ["", "folder/"])
def test_output_must_name_a_file(output, cli):
    assert cli("optimize", DEMO, output)[0] == 2


def test_closed_pipe_does_not_change_the_verdict():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "normfold", "check", DEMO, DEMO], stdout=writer)
    os.close(writer)
    assert done.returncode == 0


@pytest.mark.parametrize(
    "line",
    [
        "optimize m.onnx data/a.npz --inputs data/a.npz",
        "optimize m.onnx data/a.npz --calibrate data",
        "optimize m.onnx data/a.npy --inputs image:data/a.npy",
        "check m.onnx m.onnx --inputs data --save-inputs data/a.npz",
    ],
)
def test_data_that_is_read_is_never_written_over(line, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(DEMO, "m.onnx")
    (tmp_path / "data").mkdir()
    image = np.random.default_rng(0).standard_normal((16, 3, 64, 64), np.float32)
    np.savez("data/a.npz", image=image)
    np.save("data/a.npy", image)
    status, output = cli(*line.split())
    assert status == 2 and "this command reads it" in output


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such names")
def test_file_names_that_are_not_utf8(cli, tmp_path):
    source, output = (tmp_path / os.fsdecode(name) for name in (b"\xe9.onnx", b"\xe8.onnx"))
    shutil.copy(DEMO, source)
    assert cli("optimize", source, output, "--external-data")[0] == 0
    assert cli("check", source, output)[0] == 0


def test_terminal_that_cannot_show_every_character():
    done = command("inspect", DEMO, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and "LayerNorm" in done.stdout


def test_long_work_prints_plain_lines_off_a_terminal(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    _, output = cli("optimize", DEMO, tmp_path / "out.onnx", "--no-check")
    assert "Fusing: 1/3\n" in output and "\x1b" not in output


@pytest.mark.skipif(os.name != "posix", reason="needs a POSIX shell")
def test_closed_streams_do_not_change_the_verdict():
    line = ["sh", "-c", '"$0" -m normfold check "$1" "$1" <&- >&- 2>&-', sys.executable, DEMO]
    assert subprocess.run(line).returncode == 0


def test_quiet_still_says_that_outputs_change(cli, tmp_path):
    onnx.save(REGISTRY["train_dropout"]().model, tmp_path / "m.onnx")
    status, output = cli("optimize", tmp_path / "m.onnx", "--quiet")
    assert status == 0 and output.startswith("Outputs change on purpose")


def test_opset_that_the_runtime_does_not_load_is_refused(cli, tmp_path):
    newest = onnx.defs.onnx_opset_version()
    status, output = cli("optimize", DEMO, tmp_path / "out.onnx", "--opset", newest)
    if status == 0:
        pytest.skip("this onnxruntime loads every opset that onnx knows")
    assert status == 2 and "give a lower --opset" in output
