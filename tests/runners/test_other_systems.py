"""What Windows does differently, acted out so that any system can test it."""

import sys

import numpy as np
import pytest

import normfold
from normfold.io.load import load
from normfold.runners.float64 import in_float64
from normfold.runners.process import Worker
from tests.helpers import graph, noise, run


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
    assert worker.call("version", "openvino") == "False"
