"""One command for an export of several files."""

import json
import os
import shutil
from xml.etree import ElementTree

import jsonschema
import onnx
import pytest

import normfold
from normfold.commands import companions
from normfold.io import load
from tests.helpers import DEMO, ROOT, graph, noise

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
    assert tree(export / "out") == ["config.json", "encoder.onnx", "vae/model.onnx"]
    status, output = cli("check", export, export / "out")
    assert status == 0 and "Of 2: 2 agree" in output


def test_bad_file_stops_nothing_and_reports_cover_all(export, tmp_path, cli):
    (export / "broken.onnx").write_bytes(DEMO.read_bytes()[:500])
    reports = [f"--report={tmp_path}/r.{suffix}" for suffix in ("json", "xml", "md", "html")]
    status, output = cli("optimize", export, "--output-dir", tmp_path / "out", *reports, "-q")
    assert status == 2 and "broken.onnx:" in output and len(tree(tmp_path / "out")) == 3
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


def test_model_in_a_linked_subfolder_is_optimized_and_checked(export, tmp_path, cli):
    (export / "vae").rename(tmp_path / "store")
    (export / "vae").symlink_to("../store")
    assert cli("optimize", export, "--output-dir", tmp_path / "out", "--no-check")[0] == 0
    assert "vae/model.onnx" in tree(tmp_path / "out")
    onnx.save(graph(SMALL.format("Relu")), tmp_path / "store/model.onnx")
    assert cli("check", export, tmp_path / "out")[0] == 1


@pytest.mark.parametrize("target", [".", "..", "../..", "loop", "nowhere"])
def test_link_that_leads_in_a_circle_or_nowhere_is_named(target, export, cli):
    (export / "vae/loop").symlink_to(target)
    status, output = cli("check", export, export)
    assert status == 0 and "Of 2: 2 agree" in output and "loop" in output


def test_iterator_of_inputs_serves_every_model(tmp_path):
    (tmp_path / "in").mkdir()
    for op in ("Tanh", "Relu"):
        onnx.save(graph(SMALL.format(op)), tmp_path / f"in/{op}.onnx")
    inputs = iter([{"x": noise(2, 4)}])
    assert normfold.optimize_files(tmp_path / "in", tmp_path / "out", inputs=inputs)


TAKEN = ["encoder.onnx.json", "tokenizer/spiece.model", "vae/config.json"]
LEFT = [
    ".env",
    "checkpoint-5/config.json",
    "checkpoint-5/optimizer.pt",
    "model.safetensors",
    "model.safetensors.index.json",
    "old.onnx_data",
]


def test_small_files_come_along_and_the_others_are_named(export, tmp_path, monkeypatch):
    monkeypatch.setattr(companions, "MAX_BYTES", 1 << 20)
    for name in (*TAKEN, *LEFT, "../.secret"):
        (export / name).parent.mkdir(exist_ok=True)
        (export / name).write_text(name)
    shutil.copy(DEMO, export / "encoder.onnx.bak")
    (export / "corpus.txt").write_bytes(bytes(2 << 20))
    (export / "key.txt").symlink_to("../.secret")
    report = normfold.optimize_files(export, tmp_path / "out", check=False)
    assert tree(tmp_path / "out") == sorted(
        [*TAKEN, "config.json", "encoder.onnx", "vae/model.onnx"]
    )
    assert all((tmp_path / "out" / name).read_text() == name for name in TAKEN)
    left_out = " ".join(note for note in report.notes if note.startswith("Left out"))
    assert all(name in left_out for name in (*LEFT, "encoder.onnx.bak", "corpus.txt", "key.txt"))


def test_cache_of_links_in_a_hidden_folder_becomes_plain_files(export, tmp_path):
    blobs = export.rename(tmp_path / ".cache")
    export.mkdir()
    for name in ("encoder.onnx", "config.json"):
        (export / name).symlink_to(blobs / name)
    normfold.optimize_files(export, tmp_path / "out", check=False)
    shutil.rmtree(blobs)
    assert (tmp_path / "out/config.json").read_text() == "{}"


def test_copy_follows_its_source_until_the_user_changes_it(export, tmp_path):
    copy = tmp_path / "out/config.json"
    for text in ("[1]", "[2]"):
        (export / "config.json").write_text(text)
        normfold.optimize_files(export, tmp_path / "out", check=False)
        assert copy.read_text() == text
    copy.write_text("[3]")
    report = normfold.optimize_files(export, tmp_path / "out", check=False)
    assert copy.read_text() == "[3]" and "Not replaced" in report.notes[-1]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")
def test_copy_is_as_private_as_its_source(export, tmp_path):
    (export / "config.json").chmod(0o600)
    normfold.optimize_files(export, tmp_path / "out", check=False)
    assert (tmp_path / "out/config.json").stat().st_mode & 0o077 == 0


def test_second_run_reads_each_neighbour_a_fixed_number_of_times(wide, tmp_path, monkeypatch):
    parse, parsed = load.parse, []
    monkeypatch.setattr(load, "parse", lambda path: parsed.append(path) or parse(path))
    counts = []
    for count in (4, 16):
        folder = tmp_path / str(count)
        folder.mkdir()
        for index in range(count):
            onnx.save(wide.model, folder / f"{index}.onnx")
        for _ in range(2):
            parsed.clear()
            normfold.optimize_files(folder, f"{folder}-out", check=False, external_data=True)
        counts.append(len(parsed))
    assert counts[1] <= 4.1 * counts[0]
