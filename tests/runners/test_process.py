"""The child process that runs onnxruntime, in the surroundings that users have."""

import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import onnx
import pytest

import normfold
from normfold.runners.process import Worker
from tests.helpers import DEMO, command, parse

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and Linux's limits")


def with_site(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return os.environ | {"PYTHONPATH": str(folder)}


def test_output_at_start_up_is_not_taken_for_a_reply(tmp_path):
    greeting = "print('Welcome', end='', flush=True); print('to the cluster')"
    environment = with_site(tmp_path, {"sitecustomize.py": greeting})
    assert command("check", DEMO, DEMO, env=environment).returncode == 0


@pytest.mark.parametrize(
    ("source", "cause"),
    [("", "no attribute"), ("import its_library", "its_library"), ("import os; os._exit(7)", "7")],
)
def test_broken_install_gets_its_cause_and_the_cure(source, cause, tmp_path):
    environment = with_site(tmp_path, {"onnxruntime/__init__.py": source})
    done = command("optimize", DEMO, tmp_path / "out.onnx", env=environment)
    assert done.returncode == 2 and cause in done.stderr and "pip uninstall" in done.stderr


@linux
@pytest.mark.parametrize(("given", "seen"), [(None, b"1"), ("0", b"0")])
def test_telemetry_is_off_unless_the_user_has_chosen(given, seen, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    if given:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", given)
    monkeypatch.setattr("normfold.runners.process._START", "print(flush=True); input()")
    worker = Worker()
    child = worker._started()
    child.stdout.readline()
    variables = Path(f"/proc/{child.pid}/environ").read_bytes().split(b"\0")
    worker.stop()
    assert b"ORT_DISABLE_TELEMETRY=" + seen in variables


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def status_of(pid):
    """The fields of /proc/PID/stat from the state on; empty once the process has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []
    return [] if fields[0] == "Z" else fields


@linux
@pytest.mark.parametrize("name", ["SIGHUP", "SIGKILL"])
def test_worker_ends_with_its_parent_even_in_an_endless_run(name, tmp_path):
    model = parse("""g (float[2] x) => (float[2] y) <bool yes = {1}> {
        y = Loop("", yes, x) <body = b (int64 i, bool go, float[2] a) => (bool on, float[2] b)
        { on = Identity(go) b = Neg(a) }> }""")
    onnx.save(model, path := tmp_path / "m.onnx")
    line = [sys.executable, "-m", "normfold", "check", path, path]
    with subprocess.Popen(line, preexec_fn=lambda: signal.signal(1, signal.SIG_DFL)) as parent:
        pids = (entry.name for _ in range(9999) for entry in Path("/proc").glob("[0-9]*"))
        child = next(pid for pid in pids if status_of(pid)[1:2] == [str(parent.pid)])
        wait_for(lambda: int(status_of(child)[11]) > os.sysconf("SC_CLK_TCK"))  # It is running.
        parent.send_signal(getattr(signal, name))
    wait_for(lambda: not status_of(child))


@linux
def test_full_temporary_folder_is_an_error(wide, tmp_path):
    import resource

    onnx.save(wide.model, tmp_path / "m.onnx")
    done = command(
        "optimize",
        tmp_path / "m.onnx",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
    )
    assert done.returncode == 2 and "TMPDIR" in done.stderr


def test_parity_error_can_cross_to_another_process():
    model = parse("g (float[2] x) => (float[2] y) { z = Sub(x, x) y = Div(z, z) }")
    with pytest.raises(normfold.ParityError) as raised:
        normfold.optimize(model, strict=True)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (str(copy), copy.report.verdict) == (str(raised.value), "inconclusive")
