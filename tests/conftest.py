import numpy as np
import onnx
import pytest

from normfold.cli.main import main
from tests.helpers import case_of, why_no_cuda


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process; returns its status and all that it printed."""

    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return run


@pytest.fixture
def wide():
    """Two dense layers with weights too large to be kept inline; the first has a BatchNorm."""

    def build(g):
        y = g.Relu(g.bn(g.Gemm(g.input("N", 48), g.weight(48, 48)), 48))
        return g.MatMul(y, g.weight(48, 40).astype(np.float32))

    return case_of(build)


@pytest.fixture
def external(wide, tmp_path):
    """That model on disk, with its weights in a data file."""
    path = tmp_path / "in" / "model.onnx"
    path.parent.mkdir()
    onnx.save(
        wide.copy(), path, save_as_external_data=True, location="weights.bin", size_threshold=64
    )
    return path


@pytest.fixture
def gpu():
    if reason := why_no_cuda():
        pytest.skip(reason)
