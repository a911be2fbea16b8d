"""The examples in the README and the manual run, on the demo model."""

import inspect
import re
import shlex
import shutil

import numpy as np
import onnx
import pytest

from tests.helpers import DEMO, ROOT, command, op_types, parse
from tools import manual

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


def without_measurements(text):
    return re.sub(r"(error|limit) [\d.e+-]*\d", r"\1", text).split()


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A folder with the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    for folder in ("models", "batches"):
        (tmp_path / folder).mkdir()
    shutil.copy(DEMO, "model.onnx")
    shutil.copy(DEMO, "models")
    for index in range(2):
        image = np.random.default_rng(index).standard_normal((8, 3, 64, 64), np.float32)
        np.savez(f"batches/{index}.npz", image=image)


@pages_with("console")
def test_commands_succeed_and_print_what_is_shown(page, cli):
    for block in blocks(page, "console"):
        for example in block.split("$ normfold ")[1:]:
            line, _, shown = example.partition("\n")
            status, output = cli(*shlex.split(line))
            assert status == 0, output
            if shown:
                start = output.index(shown.splitlines()[0])  # Progress lines may come first.
                assert without_measurements(output[start:]) == without_measurements(shown)


@pages_with("python")
def test_python_runs(page, tmp_path):
    for block in blocks(page, "python"):
        names = {}
        exec(compile(block, page.name, "exec"), names)
        for test in (value for name, value in names.items() if name.startswith("test_")):
            test(*[tmp_path] * len(inspect.signature(test).parameters))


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
        text = (page.parent / (file or page.name)).read_text("utf-8")
        headings = re.findall(r"^#+ (.*)", text, re.M)
        assert anchor in ["", *(heading.lower().replace(" ", "-") for heading in headings)]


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
