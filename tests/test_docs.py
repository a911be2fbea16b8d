"""The examples in the README and the manual run, on the demo model."""

import inspect
import re
import shlex
import shutil
import sys
from importlib.util import find_spec

import numpy as np
import onnx
import pytest

from tests.helpers import DEMO, ROOT, command, op_types, parse
from tools import manual

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def examples(page):
    return re.findall(r"^```(console|python)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def without_measurements(text):
    return " ".join(re.sub(r"(error|limit) [\d.e+-]*\d", r"\1", text).split())


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A folder with the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    for folder in ("models", "batches"):
        (tmp_path / folder).mkdir()
    shutil.copy(DEMO, "model.onnx")
    shutil.copy(DEMO, "models")
    shutil.copytree(ROOT / "models" / "examples", "models/examples")
    (tmp_path / "deployed").symlink_to(sys.prefix, target_is_directory=True)
    for index in range(2):
        image = np.random.default_rng(index).standard_normal((8, 3, 64, 64), np.float32)
        np.savez(f"batches/{index}.npz", image=image)


def assert_runs_as_shown(example, cli):
    """In what is shown, … stands for any text."""
    line, _, shown = example.partition("\n")
    if "--provider openvino" in line and not find_spec("openvino"):
        return
    status, output = cli(*shlex.split(line))
    assert status == int("The models differ" in shown), output
    parts = (re.escape(without_measurements(part)) for part in shown.split("…"))
    assert re.search(".*".join(parts) + "$", without_measurements(output)), output


def assert_python_runs(block, folder):
    names = {}
    exec(compile(block, "example", "exec"), names)
    for test in (value for name, value in names.items() if name.startswith("test_")):
        test(*[folder] * len(inspect.signature(test).parameters))


@pytest.mark.parametrize("page", filter(examples, PAGES), ids=lambda page: page.stem)
def test_examples_run_in_their_order_and_print_what_is_shown(page, cli, tmp_path):
    for language, block in examples(page):
        if language == "python":
            assert_python_runs(block, tmp_path)
        for example in block.split("$ normfold ")[1:]:
            assert_runs_as_shown(example, cli)


def test_workflow_steps_succeed(cli, tmp_path):
    (workflow,) = blocks(ROOT / "docs" / "pipelines.md", "yaml")
    steps = re.findall(r"run: normfold (.*)", workflow)
    assert [cli(*shlex.split(step))[0] for step in steps] == [0, 0]
    assert "The models agree" in (tmp_path / "parity.md").read_text("utf-8")


def test_ci_runs_the_readmes_test_command():
    (line,) = [block for block in blocks(ROOT / "README.md", "sh") if "pytest" in block]
    assert line in (ROOT / ".ci" / "run").read_text("utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", page.read_text("utf-8")):
        text = (page.parent / (file or page.name)).read_text("utf-8", "replace")
        headings = (h.lower().replace(",", "") for h in re.findall(r"^#+ (.*)", text, re.M))
        assert anchor in ["", *(heading.replace(" ", "-") for heading in headings)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_tables_that_are_made_from_the_code_are_current(page):
    assert page.read_text("utf-8") == manual.current(page), "run `python -m tools.manual`"


def test_example_rule_takes_one_file_and_one_line(tmp_path):
    page, passes = ROOT / "docs" / "architecture.md", tmp_path / "normfold" / "passes"
    shutil.copytree(ROOT / "normfold", tmp_path / "normfold")
    (passes / "cleanup" / "negation.py").write_text(*blocks(page, "python"))
    listed = (passes / "registry.py").read_text("utf-8")
    line = f"    MAKE_RUNNABLE,\n    {blocks(page, 'text')[0]}"
    (passes / "registry.py").write_text(listed.replace("    MAKE_RUNNABLE,\n", line), "utf-8")
    text = "g (int64[N] x) => (int64[N] y) { a = Neg(x) b = Neg(a) y = Add(b, x) }"
    onnx.save(parse(text), "m.onnx")
    for flags, ops in (([], ["Add"]), (["--skip", "negation"], ["Neg", "Neg", "Add"])):
        assert command("optimize", "m.onnx", *flags).returncode == 0
        assert op_types(onnx.load("m.opt.onnx")) == ops
