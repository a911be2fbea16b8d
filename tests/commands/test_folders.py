"""One command for an export of several files."""

import json
import shutil
from xml.etree import ElementTree

import jsonschema
import onnx
import pytest

import normfold
from tests.helpers import DEMO, ROOT, graph

SMALL = "(float[n,4] x) => (float[n,4] y) {{ y = {}(x) }}"


@pytest.fixture
def export(tmp_path):
    (tmp_path / "export/vae").mkdir(parents=True)
    shutil.copy(DEMO, tmp_path / "export/encoder.onnx")
    onnx.save(graph(SMALL.format("Tanh")), tmp_path / "export/vae/model.onnx")
    (tmp_path / "export/config.json").write_text("{}")
    return tmp_path / "export"


def tree(folder):
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


def test_tree_is_mirrored_and_checked(export, cli):
    for _ in range(2):  # The results inside the export are not taken for models of it.
        assert cli("optimize", export, "--output-dir", export / "out")[0] == 0
    assert tree(export / "out") == ["encoder.onnx", "vae/model.onnx"]
    status, output = cli("check", export, export / "out")
    assert status == 0 and "Of 2: 2 agree" in output


def test_bad_file_stops_nothing_and_reports_cover_all(export, tmp_path, cli):
    (export / "broken.onnx").write_bytes(DEMO.read_bytes()[:500])
    reports = [f"--report={tmp_path}/r.{suffix}" for suffix in ("json", "xml", "md", "html")]
    status, output = cli("optimize", export, "--output-dir", tmp_path / "out", *reports, "-q")
    assert status == 2 and "broken.onnx:" in output and len(tree(tmp_path / "out")) == 2
    report = normfold.read_report(tmp_path / "r.json")
    assert [part.outcome for part in report.parts] == ["unusable", "agree", "agree"] and not report
    schema = json.loads((ROOT / "docs/report.schema.json").read_bytes())
    jsonschema.validate(json.loads((tmp_path / "r.json").read_bytes()), schema)
    suites = ElementTree.parse(tmp_path / "r.xml").getroot()
    assert [suite.get("errors") for suite in suites] == ["1", "0", "0"]


def test_wrong_or_missing_model_differs(export, tmp_path, cli):
    normfold.optimize_files(export, tmp_path / "out", check=False)
    onnx.save(graph(SMALL.format("Relu")), tmp_path / "out/vae/model.onnx")
    (tmp_path / "out/encoder.onnx").unlink()
    status, output = cli("check", export, tmp_path / "out")
    assert status == 1 and "Of 2: 2 differ" in output and "no such model" in output


def test_files_and_folders_together(export, tmp_path, cli):
    line = ["optimize", export / "vae", "--no-check", DEMO, "--output-dir", tmp_path / "out"]
    assert cli(*line)[0] == 0 and tree(tmp_path / "out") == ["demo.onnx", "vae/model.onnx"]


def test_nothing_is_overwritten(export, tmp_path, cli):
    before = (export / "encoder.onnx").read_bytes()
    assert "one of the models" in cli("optimize", export, "--output-dir", export)[1]
    other = shutil.copy(DEMO, tmp_path / "model.onnx")
    assert (
        "would both" in cli("optimize", other, export / "vae/model.onnx", "--output-dir", export)[1]
    )
    assert cli("optimize", other, "--output-dir", export / "vae")[0] == 2
    assert (export / "encoder.onnx").read_bytes() == before
    assert onnx.load(export / "vae/model.onnx").graph.node[0].op_type == "Tanh"


def test_folder_needs_the_flag(export, cli):
    status, output = cli("optimize", export)
    assert status == 2 and "--output-dir" in output
