"""What Windows does differently, acted out so that any system can test it."""

import _thread
import errno
import os
import signal
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import normfold
from normfold.errors import Crash
from normfold.io.load import load
from normfold.options import _interpreter
from normfold.runners import process
from normfold.runners.child import onnxruntime_engine
from normfold.runners.float64 import in_float64
from normfold.runners.process import Worker
from normfold.runners.scratch import Scratch
from tests.helpers import DEMO, graph, noise, parse, run


@pytest.fixture
def narrow_integers(monkeypatch):
    """As in NumPy 1 on Windows, Python's integers become int32 unless a type is named."""

    def narrowing(make, untyped_arguments):
        def narrowed(*arguments, **options):
            array = make(*arguments, **options)
            is_typed = "dtype" in options or len(arguments) > untyped_arguments
            is_own = sys._getframe(1).f_globals["__name__"].startswith("normfold")
            is_default = array.dtype == np.int64 and not isinstance(arguments[0], np.ndarray)
            return array.astype(np.int32) if is_own and is_default and not is_typed else array

        return narrowed

    monkeypatch.setattr(np, "array", narrowing(np.array, 1))
    monkeypatch.setattr(np, "arange", narrowing(np.arange, 3))


def test_changed_row_of_a_table_is_found_with_narrow_integers(narrow_integers):
    table, changed = noise(5000, 64), noise(5000, 64)
    changed[4321, :9] *= 1.5
    text = "(int64[1, 8] ids) => (float[1, 8, 64] y) { e = Gather(table, ids) y = Tanh(e) }"
    report = normfold.check(graph(text, table=table), graph(text, table=changed))
    assert report.verdict == "differ" and "lookup table" in report.explanation


def test_float64_form_runs_with_narrow_integers(narrow_integers):
    text = "(float[2, 3, 8] x) => (float[2, 3, 8] y) { y = InstanceNormalization(x, s, b) }"
    model, x = graph(text, 18, s=noise(3), b=noise(3, seed=1)), noise(2, 3, 8)
    wide = in_float64(load(model)).to_proto()
    np.testing.assert_allclose(run(wide, x=x), run(model, x=x), atol=1e-5)


@pytest.fixture
def worker():
    worker = Worker()
    yield worker
    worker.stop()


def test_runtime_that_loads_late_finds_no_pipe_on_standard_input(worker, tmp_path, monkeypatch):
    source = "import os, stat; get_version = lambda: stat.S_ISFIFO(os.fstat(0).st_mode)"
    (tmp_path / "openvino.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert worker.call("version", "openvino:openvino") == "False"


@pytest.fixture
def held(monkeypatch):
    """Files that can be read, but neither written nor removed."""
    paths, open_path, unlink = set(), Path.open, Path.unlink

    def require_free(path):
        if path in paths:
            raise PermissionError(errno.EACCES, "Permission denied")

    def opened(path, mode="r", *arguments, **options):
        if mode not in ("r", "rb"):
            require_free(path)
        return open_path(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", opened)
    monkeypatch.setattr(Path, "unlink", lambda path: require_free(path) or unlink(path))
    return paths


@pytest.fixture
def scratch():
    with ExitStack() as cleanup:
        yield Scratch(cleanup)


def test_weights_go_around_a_held_file_and_need_few_files(scratch, held):
    weights, places = [ir.Tensor(noise(16, seed=seed)) for seed in range(20)], []
    for index, weight in enumerate(weights):
        places.append(scratch.spill(weight))
        held.clear()
        if index % 2 == 0:
            held.add(places[-1][0])
    assert [scratch.spill(weight) for weight in weights] == places
    assert [path.stat().st_size for path in scratch.folder.iterdir()] == [10 * 64] * 2
    for weight, (path, offset) in zip(weights, places):
        assert path.read_bytes()[offset : offset + 64] == weight.tobytes()


def test_model_file_goes_around_a_held_one_and_removes_a_free_one(scratch, held):
    held.add(scratch.model_file(b"held"))
    scratch.model_file(b"free")
    assert scratch.model_file(b"last").read_bytes() == b"last"
    assert {path.read_bytes() for path in scratch.folder.iterdir()} == {b"held", b"last"}


@pytest.fixture
def interruptible():
    """A shell starts a background job with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_interrupt_that_wakes_no_wait_ends_an_endless_run(worker, monkeypatch, interruptible):
    monkeypatch.setattr(process, "TIME_LIMIT", 60)
    model = parse("""g () => (float y) <bool yes = {1}, float x = {1}> {
        y = Loop("", yes, x) <body = b (int64 i, bool go, float a) => (bool on, float b)
        { on = Identity(go) b = Neg(a) }> }""")
    worker.call("open", 0, model.SerializeToString(), "onnxruntime:cpu")
    child, ended_before = worker._started(), []
    monkeypatch.setattr(
        worker, "stop", lambda: ended_before.append(child.poll()) or Worker.stop(worker)
    )
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.5, _thread.interrupt_main).start()
        worker.call("run", 0, {})
    assert ended_before == [None]


def test_crash_code_is_given_as_windows_writes_it(worker, monkeypatch):
    worker.call("version", "onnxruntime:cpu")
    child = worker._started()
    child.kill()
    child.wait()
    monkeypatch.setattr(child, "returncode", 3221225477)
    with pytest.raises(Crash, match="0xc0000005"):
        worker.call("version", "onnxruntime:cpu")


def test_log_in_utf16_gives_a_readable_reason(monkeypatch):
    def failing(*arguments, **options):
        os.write(2, "\x1b[1;31mcudnn64_9.dll is missing\x1b[m\n".encode("utf-16-le"))
        raise RuntimeError

    monkeypatch.setattr(onnxruntime_engine, "Session", failing)
    reason = onnxruntime_engine.why_not("cpu", b"")
    assert reason.startswith("CPU does not run: cudnn64_9.dll is missing\n")


def test_closed_pipe_that_gives_einval_does_not_change_the_verdict(cli, monkeypatch):
    def failing(report):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr("normfold.report.terminal.show", failing)
    assert cli("check", DEMO, DEMO.parent / "examples" / "wrong_epsilon.onnx")[0] == 1


def test_python_is_found_without_its_suffix(tmp_path):
    (tmp_path / "python.exe").touch(0o755)
    assert _interpreter(tmp_path / "python") == str(tmp_path / "python.exe")
