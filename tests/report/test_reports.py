import hashlib
import json
import os
import stat
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import onnx
import pytest
from markdown_it import MarkdownIt

import normfold
from normfold.records import FORMAT_VERSION
from tests.helpers import DEMO, ROOT, case_of, graph, noise
from tools import report_schema

NAME = "<script>alert(1)</script> [red]| **b** [l](http://x) `c` ]]> \x1b[2J\n# _h_ é"
SHOWN = NAME.replace("\x1b", "\\x1b").replace("\n", "\\n")
SCHEMA = json.loads((ROOT / "docs" / "report.schema.json").read_bytes())


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


@pytest.fixture(params=["optimize", "check"])
def reports(request, tmp_path, cli):
    for file, op in (("a.onnx", "Tanh"), ("b.onnx", "Sqrt")):
        model = case_of(
            lambda g, op=op: g.bn(getattr(g, op)(g.input("N", 4), out=NAME + "!"), 4, out=NAME)
        ).model
        onnx.save(model, tmp_path / file)
    paths = {suffix: tmp_path / f"report.{suffix}" for suffix in ("json", "xml", "md", "HTML")}
    flags = [item for path in paths.values() for item in ("--report", path)]
    flags += [*["-o"] * (request.param == "optimize"), tmp_path / "b.onnx"]
    status, output = cli(request.param, tmp_path / "a.onnx", *flags)
    assert status == (request.param == "check")
    return {suffix: path.read_text(encoding="utf-8") for suffix, path in paths.items()} | {
        "terminal": output,
        "status": status,
    }


def test_names_stay_text_everywhere(reports):
    assert "\x1b" not in reports["terminal"] and "[red]| **b**" in reports["terminal"]
    page = Page(reports["HTML"])
    assert SHOWN in page.text and "svg" in page.tags
    assert "script" not in page.tags and not page.attributes & {"src", "href"}
    rendered = Page(MarkdownIt("commonmark").enable("table").render(reports["md"]))
    assert SHOWN in rendered.text and not rendered.tags & {"script", "a", "code", "em", "h1"}
    suite = ElementTree.fromstring(reports["xml"])[0]
    assert SHOWN in [case.get("name") for case in suite]
    assert (suite.get("failures") != "0") == bool(reports["status"])


def test_json_follows_its_schema_and_reads_back(reports, tmp_path):
    fields = json.loads(reports["json"], parse_constant=pytest.fail)
    jsonschema.validate(fields, SCHEMA)
    for role, file in (("reference", "a.onnx"), ("candidate", "b.onnx")):
        assert fields[role]["sha256"] == {
            file: hashlib.sha256((tmp_path / file).read_bytes()).hexdigest()
        }
    normfold.write_report(normfold.read_report(tmp_path / "report.json"), tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text(encoding="utf-8") == reports["json"]


def test_published_schema_is_current():
    assert report_schema.schema() == SCHEMA


def in_current_format(stored):
    """With the fields that later formats have added, all empty."""
    report = {name: [] for name in ("losses", "fidelity", "generations", "float16", "parts")}
    report |= stored | {"format_version": FORMAT_VERSION}
    report["fidelity"] = [item | {"kl": None} for item in report["fidelity"]]
    report["timings"] = [item | {"step": ""} for item in report["timings"]]
    report["parts"] = [
        part | {"report": part["report"] and in_current_format(part["report"])}
        for part in report["parts"]
    ]
    return report


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("released").glob("*.json")), ids=lambda path: path.stem
)
def test_report_of_a_released_format_opens_whole(path, tmp_path):
    """These files are never regenerated: a new format adds a file, and a migration."""
    normfold.write_report(normfold.read_report(path), tmp_path / "again.json")
    again, stored = (json.loads(file.read_bytes()) for file in (tmp_path / "again.json", path))
    assert again == in_current_format(stored)


def test_report_never_takes_the_place_of_a_model(tmp_path, cli):
    (tmp_path / "m.json").write_bytes(DEMO.read_bytes())
    for report in ("m.json", "out.json", "report.txt"):
        assert (
            cli(
                "optimize",
                tmp_path / "m.json",
                tmp_path / "out.json",
                "--report",
                tmp_path / report,
            )[0]
            == 2
        )
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [DEMO.read_bytes()]


@pytest.mark.parametrize(
    "mistake", [["absent.onnx"], [DEMO, "--no-such-flag"], [DEMO, "--seed=-1"]]
)
def test_failed_run_leaves_no_earlier_report(mistake, tmp_path, cli):
    flags = [f"--report={tmp_path}/r.{suffix}" for suffix in ("json", "xml", "md", "html")]
    assert cli("check", DEMO, DEMO, *flags)[0] == 0 and len(list(tmp_path.iterdir())) == 4
    assert cli("check", DEMO, *mistake, *flags)[0] == 2 and not list(tmp_path.iterdir())


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")
def test_private_report_stays_private(tmp_path, cli):
    report = tmp_path / "r.json"
    assert normfold.check(DEMO, DEMO, report=report)
    usual = report.stat().st_mode
    report.chmod(0o600)
    assert cli("check", DEMO, DEMO, "--report", report)[0] == 0
    assert normfold.optimize(DEMO, check=False, report=report)
    assert stat.S_IMODE(report.stat().st_mode) == 0o600
    report.unlink()
    assert normfold.check(DEMO, DEMO, report=report) and report.stat().st_mode == usual


@pytest.mark.parametrize("command", ["optimize", "check", "bench"])
def test_failed_run_removes_a_released_report(command, tmp_path, cli):
    released = Path(__file__).with_name("released") / f"1-{command}.json"
    paths = [tmp_path / f"r.{suffix}" for suffix in ("json", "xml", "md", "html")]
    normfold.write_report(normfold.read_report(released), *paths[1:])
    paths[0].write_bytes(released.read_bytes())
    assert cli("optimize", tmp_path / "absent.onnx", *(f"--report={p}" for p in paths))[0] == 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("README.md", "# my notes on normfold"),
        ("notes.md", "## normfold check: how we use it\n\nRun it nightly.\n"),
        ("notes.md", "## normfold check: a vs b\n\n**The models agree.**\n\nSo we ship b.\n"),
        ("notes.md", "## normfold check: to do\n\n- run it nightly\n"),
        ("r.json", '{"verdict": 1, "tool": "normfold"}'),
        ("r.xml", '<?xml version="1.0"?><testsuites><testsuite name="normfold"/></testsuites>'),
        ("r.html", "<!doctype html><title>normfold check: a guide</title>"),
    ],
)
def test_failed_run_spares_a_file_that_only_mentions_normfold(name, text, tmp_path, cli):
    (tmp_path / name).write_text(text)
    assert cli("optimize", tmp_path / "absent.onnx", "--report", tmp_path / name)[0] == 2
    assert (tmp_path / name).read_text() == text


def test_failed_call_leaves_no_earlier_report_and_removes_nothing_else(tmp_path):
    report, other = tmp_path / "r.json", tmp_path / "settings.json"
    other.write_text("{}")
    assert normfold.check(DEMO, DEMO, report=report)
    with pytest.raises(normfold.InputError):
        normfold.check(DEMO, tmp_path / "absent.onnx", report=[report, other])
    assert list(tmp_path.iterdir()) == [other]


def test_junit_names_are_unique_and_failures_have_a_body(tmp_path):
    report = normfold.read_report(Path(__file__).with_name("released") / "1-check.json")
    failure = replace(report.comparisons[0], verdict=normfold.Verdict.DIFFER)
    report.comparisons += [failure, failure, replace(failure, name=f"{failure.name} (2)")]
    normfold.write_report(report, tmp_path / "r.xml")
    cases = list(ElementTree.parse(tmp_path / "r.xml").iter("testcase"))
    assert len({(case.get("classname"), case.get("name")) for case in cases}) == len(cases)
    assert all(item.text for case in cases for item in case.iter("failure"))


def test_summary_leads_with_what_changed_and_where_it_runs(cli, tmp_path):
    reports = [tmp_path / f"report.{suffix}" for suffix in ("md", "html", "xml")]
    flags = [item for path in reports for item in ("--report", path)]
    _, output = cli("optimize", DEMO, tmp_path / "out.onnx", *flags)
    for text in (output, *(path.read_text("utf-8") for path in reports)):
        assert "Folded 4 BatchNorms; fused 2 LayerNorms and 1 RMSNorm." in text
        assert "The result runs in onnxruntime 1.25 or later. Unlike the input" in text
        assert text.count("Unlike the input") == 1
    assert output.index("Folded") < output.index("found")
    assert "shipped" not in reports[0].read_text("utf-8") + reports[1].read_text("utf-8")


def test_a_group_norm_in_its_fastest_form_is_not_called_left(cli, tmp_path):
    text = """(float[2,8,4,4] x) => (float[2,8,4,4] y) { g = Reshape(x, groups)
        n = InstanceNormalization(g, ones, zeros) r = Reshape(n, back)
        m = Mul(r, gain) y = Add(m, bias) }"""
    weights = {"groups": [0, 2, -1], "back": [2, 8, 4, 4], "ones": [1.0] * 2, "zeros": [0.0] * 2}
    model = graph(text, gain=noise(8, 1, 1), bias=noise(8, 1, 1, seed=1), **weights)
    onnx.save(model, tmp_path / "model.onnx")
    _, output = cli("optimize", tmp_path / "model.onnx")
    assert "Changed no node." in output and "GroupNorm is already in its fastest form" in output
    assert "GroupNorm left" not in output
