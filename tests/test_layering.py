"""Imports run one way, and the source explains itself."""

import ast
import re
from graphlib import TopologicalSorter

import pytest

from tests.helpers import ROOT

ROWS = [
    {"records", "remarks", "errors", "progress", "providers", "options"},
    {"ops"},
    {"targets"},
    {"io"},
    {"graph"},
    {"analysis"},
    {"runners"},
    {"inputs"},
    {"verify"},
    {"passes"},
    {"report"},
    {"commands"},
    {"cli", "testing", "__init__", "__main__"},
]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text("utf-8")
    for path in sorted((ROOT / "normfold").rglob("*.py"))
}


def imports(source):
    """The modules of normfold that a file imports, in any of the three spellings."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names.update([node.module, *(f"{node.module}.{alias.name}" for alias in node.names)])
    return names & SOURCES.keys()


def row_of(module):
    return next(index for index, row in enumerate(ROWS) if module.split(".")[1] in row)


@pytest.mark.parametrize(
    "line",
    [
        "import normfold.cli.main",
        "from normfold.cli import main",
        "from normfold.cli.main import run",
    ],
)
def test_every_spelling_of_an_import_is_seen(line):
    assert imports(line) == {"normfold.cli.main"}


@pytest.mark.parametrize("module", SOURCES)
def test_a_row_imports_only_from_rows_above_it(module):
    imported = imports(SOURCES[module])
    assert [other for other in imported if row_of(other) > row_of(module)] == []
    rooms = {other.split(".")[1] for other in imported}
    if module.startswith("normfold.verify"):  # It must not share the blind spots of the rules.
        assert "analysis" not in rooms
    if module.startswith("normfold.passes") and module != "normfold.passes.driver":
        assert "verify" not in rooms


@pytest.mark.parametrize("module", SOURCES)
def test_only_the_child_imports_relatively_and_it_needs_no_normfold(module):
    if module.startswith("normfold.runners.child"):
        assert not imports(SOURCES[module])
    else:
        assert "\nfrom ." not in SOURCES[module]


def test_imports_form_no_circle():
    order = TopologicalSorter({module: imports(source) for module, source in SOURCES.items()})
    assert set(order.static_order()) == SOURCES.keys()


def test_classes_say_what_they_are_and_numbers_where_they_come_from():
    silent = []
    for module, source in SOURCES.items():
        lines = source.splitlines()
        for node in ast.parse(source).body:
            if isinstance(node, ast.ClassDef) and not ast.get_docstring(node):
                silent.append(f"{module}.{node.name}")
            is_number = isinstance(node, ast.Assign) and re.match(
                r"\(*-?\d", ast.unparse(node.value)
            )
            own, above = lines[node.lineno - 1 : node.end_lineno], lines[node.lineno - 2]
            if is_number and "#" not in "".join(own) and not above.startswith("#"):
                silent.append(f"{module}.{ast.unparse(node.targets[0])}")
    assert silent == []
