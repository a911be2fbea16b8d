"""We replace only what we wrote and nobody changed, and copies are as private as their sources."""

import base64
import io
import json
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest

import normfold
import normfold.commands.optimize
from normfold.io import wire
from tests.helpers import ROOT, graph, noise

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")
SUFFIXES = ("json", "xml", "md", "html")


def dense(path, seed=0, width=48):
    text = f"(float[n,{width}] x) => (float[n,{width}] y) {{ h = MatMul(x, W) y = Tanh(h) }}"
    onnx.save(graph(text, W=noise(width, width, seed=seed) / 7), path)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dense("a.onnx")
    dense("b.onnx", seed=1)
    np.savez("x.npz", x=noise(2, 48))
    before = os.umask(0o022)
    yield
    os.umask(before)


def flip_a_byte(path):
    content = bytearray(Path(path).read_bytes())
    content[len(content) // 2] ^= 1
    Path(path).write_bytes(content)


def append(path):
    with Path(path).open("a") as file:
        file.write("\nApproved.\n")


WRITERS = [
    ("optimize a.onnx --no-check", "a.opt.onnx"),
    ("optimize a.onnx --no-check --external-data", "a.opt.onnx.data"),
    ("optimize a.onnx out.onnx --no-check", "out.onnx"),
    ("optimize a.onnx --output-dir out --no-check", "out/a.onnx"),
    ("check a.onnx b.onnx --save-inputs saved.npz", "saved.npz"),
    *((f"optimize a.onnx --no-check --report r.{suffix}", f"r.{suffix}") for suffix in SUFFIXES),
]


@pytest.mark.parametrize("change", [flip_a_byte, append])
@pytest.mark.parametrize(("line", "written"), WRITERS)
def test_own_file_is_replaced_until_someone_changes_it(line, written, change, cli):
    assert cli(*line.split())[0] == cli(*line.split())[0] != 2
    change(written)
    changed = Path(written).read_bytes()
    status, output = cli(*line.split())
    assert status == 2 and "has changed" in output and Path(written).read_bytes() == changed


@pytest.mark.parametrize(("line", "written"), [item for item in WRITERS if "data" not in item[1]])
def test_file_of_someone_else_is_spared_and_an_empty_one_is_not(line, written, cli):
    Path("out").mkdir()
    shutil.copy("b.onnx", written)
    assert cli(*line.split())[0] == 2
    assert Path(written).read_bytes() == Path("b.onnx").read_bytes()
    Path(written).write_bytes(b"")
    assert cli(*line.split())[0] != 2 and Path(written).stat().st_size


@pytest.mark.parametrize("flags", [[], ["--output-dir", "out"]])
def test_result_that_is_named_after_its_model_follows_a_new_interface(flags, cli):
    for width in (48, 8):
        dense("a.onnx", width=width)
        assert cli("optimize", "a.onnx", "--no-check", *flags)[0] == 0


def test_result_of_the_last_release_is_replaced(cli):
    model = onnx.load("b.onnx")
    signature = b"\x08\xe4\xd8\xbd\xb3\xd6\xcd\xdc\xb7n" + b"\x08\x0a"
    assert signature == wire.seal(model.ir_version, int.from_bytes(b"fold"))
    Path("a.opt.onnx").write_bytes(model.SerializeToString() + signature)
    assert cli("optimize", "a.onnx", "--no-check")[0] == 0


@pytest.mark.parametrize("name", ["1-check.json", "2-optimize-folder.json"])
def test_report_of_an_earlier_release_is_replaced(name, cli):
    Path("r.json").write_bytes((ROOT / "tests/report/released" / name).read_bytes())
    assert cli("check", "a.onnx", "a.onnx", "--report", "r.json")[0] == 0


@pytest.mark.parametrize("suffix", SUFFIXES[1:])
def test_report_from_before_seals_is_replaced_unless_it_was_added_to(suffix, cli):
    path, line = Path(f"r.{suffix}"), ["check", "a.onnx", "a.onnx", "--report", f"r.{suffix}"]
    assert cli(*line)[0] == 0
    unsealed = path.read_bytes().rpartition(b"<!--")[0]
    for addition, status in ((b"", 0), (b"Approved.\n", 2)):
        path.write_bytes(unsealed + addition)
        assert cli(*line)[0] == status


def test_report_that_git_gave_other_line_ends_is_replaced(cli):
    line = ["check", "a.onnx", "a.onnx", "--report", "r.md"]
    assert cli(*line)[0] == 0
    Path("r.md").write_bytes(Path("r.md").read_bytes().replace(b"\n", b"\r\n"))
    assert cli(*line)[0] == 0


@pytest.mark.parametrize(
    "line",
    [
        "optimize a.onnx --inputs data.json --report data.json",
        "optimize a.onnx --calibrate data.json --report data.json",
        "optimize a.onnx --inputs link.json -o data.json",
        "optimize . --output-dir out --inputs data.json --report data.json",
        "check a.onnx a.onnx --inputs data.json --report data.json",
        "check . . --inputs data.json --report data.json",
        "record a.onnx golden --inputs data.json --report data.json",
        "bench a.onnx --inputs data.json --report data.json",
    ],
)
def test_file_that_is_read_is_never_written(line, cli):
    np.save(buffer := io.BytesIO(), noise(2, 48))
    content = json.dumps([{"x": {"array": base64.b64encode(buffer.getvalue()).decode()}}])
    Path("data.json").write_text(content)
    Path("link.json").symlink_to("data.json")
    status, output = cli(*line.split())
    assert status == 2 and "this command reads it" in output
    assert Path("data.json").read_text() == content


def test_own_saved_inputs_are_not_replaced_while_they_are_read(cli):
    line = ["check", "a.onnx", "b.onnx", "--save-inputs", "saved.npz"]
    assert cli(*line)[0] == 1 and np.load("saved.npz")["x"].shape[1] == 48
    assert cli(*line, "--inputs", "saved.npz")[0] == 2


def test_saving_a_result_spares_its_inputs():
    with pytest.raises(normfold.InputError, match="this command reads it"):
        normfold.optimize("a.onnx", inputs="x.npz").save("x.npz")


def test_two_outputs_at_one_path_are_refused(cli):
    status, output = cli("check", "a.onnx", "b.onnx", "--save-inputs", "r.md", "--report", "r.md")
    assert status == 2 and "twice" in output


def test_file_that_appears_during_the_run_is_spared(cli, monkeypatch):
    rewrite = normfold.commands.optimize.rewrite

    def slow(*arguments):
        shutil.copy("b.onnx", "a.opt.onnx")
        return rewrite(*arguments)

    monkeypatch.setattr(normfold.commands.optimize, "rewrite", slow)
    assert cli("optimize", "a.onnx", "--no-check")[0] == 2
    assert Path("a.opt.onnx").read_bytes() == Path("b.onnx").read_bytes()


def modes(pattern):
    return {stat.S_IMODE(path.stat().st_mode) for path in Path().glob(pattern)}


@posix
@pytest.mark.parametrize(
    ("file", "folder", "wanted"),
    [(0o600, 0o755, 0o600), (0o640, 0o755, 0o640), (0o644, 0o700, 0o600), (0o444, 0o711, 0o644)],
)
def test_copies_of_inputs_are_as_private_as_the_inputs(file, folder, wanted, cli):
    Path("data").mkdir(folder)
    Path(shutil.copy("x.npz", "data")).chmod(file)
    assert cli("record", "a.onnx", "golden", "--inputs", "data")[0] == 0
    assert cli("check", "a.onnx", "b.onnx", "--inputs", "data", "--save-inputs", "one.npz")[0] == 1
    assert cli("check", "golden", "b.onnx", "--save-inputs", "other.npz")[0] == 1
    assert modes("golden/*/*.pb") == modes("o*.npz") == {wanted}


@posix
@pytest.mark.parametrize(("pattern", "mode"), [("golden/*/*.pb", 0o600), ("golden/test*", 0o700)])
def test_recording_again_keeps_a_chmod(pattern, mode, cli):
    assert cli("record", "a.onnx", "golden", "--inputs", "x.npz")[0] == 0
    for path in Path().glob(pattern):
        path.chmod(mode)
    assert cli("record", "a.onnx", "golden")[0] == 0
    assert modes("golden/*/*.pb") == {0o600} and mode in modes(pattern)
