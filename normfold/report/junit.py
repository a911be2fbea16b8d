"""A report as JUnit XML: one test case for the verdict, and one for each check."""

from collections import Counter
from dataclasses import replace
from xml.etree import ElementTree

from normfold.records import Report, Verdict
from normfold.report import content, headline
from normfold.report.text import printable

_TAGS = {Verdict.DIFFER: "failure", Verdict.INCONCLUSIVE: "error", Verdict.UNCHECKED: "skipped"}


def render(report: Report) -> str:
    root = ElementTree.Element("testsuites")
    for part in report.parts:
        unusable = replace(
            report, verdict=Verdict.INCONCLUSIVE, explanation=part.error, candidate=None, parts=[]
        )
        root.append(_suite(unusable if part.report is None else part.report, f".{part.name}"))
    if not report.parts:
        root.append(_suite(report, ""))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def _suite(report: Report, model: str) -> ElementTree.Element:
    """The name of the `model` keeps its cases apart from those of others."""
    suite = ElementTree.Element("testsuite", name=printable(content.title(report)))

    seen = Counter[tuple[str, str]]()

    def add(group: str, name: str, verdict: Verdict, message: str) -> None:
        # GitLab shows one case of each name, and of a failure only its body.
        name, message = printable(name), printable(message)
        unique = name
        while seen[group, unique]:
            seen[group, name] += 1
            unique = f"{name} ({seen[group, name]})"
        seen[group, unique] += 1
        case = ElementTree.SubElement(
            suite, "testcase", classname=printable(f"normfold{model}.{group}"), name=unique
        )
        if verdict is Verdict.AGREE:
            ElementTree.SubElement(case, "system-out").text = message
        else:
            ElementTree.SubElement(case, _TAGS[verdict], message=message).text = message

    # What optimize wrote anyway must not turn a pipeline red.
    is_written = report.command == "optimize" and report.candidate and report.candidate.path
    said = [report.explanation, *headline.lines(report), content.mode_warning(report)]
    said += content.remarks(report)
    cases = [(report.command, "verdict", report.verdict, " ".join(filter(None, said)))]
    cases += [
        (f"{c.scope}.{c.provider}", c.name, c.verdict, c.describe()) for c in report.comparisons
    ]
    for group, name, verdict, message in cases:
        is_harmless = verdict is not Verdict.AGREE and (is_written or group.startswith("rewrite"))
        add(group, name, Verdict.UNCHECKED if is_harmless else verdict, message)
    suite.set("tests", str(len(cases)))
    for tag, total in (("failure", "failures"), ("error", "errors"), ("skipped", "skipped")):
        suite.set(total, str(len(suite.findall(f"testcase/{tag}"))))
    return suite
