import ast

import pytest

from tests.helpers import ROOT

ROWS = [
    {"records", "remarks", "target", "errors", "progress", "options"},
    {"graph"},
    {"analysis"},
    {"rules"},
    {"verify"},
    {"report"},
    {"pipeline"},
    {"cli", "testing", "__init__", "__main__"},
]
PACKAGE = ROOT / "normfold"


def row_of(part):
    return next(index for index, row in enumerate(ROWS) if part in row)


@pytest.mark.parametrize("path", sorted(PACKAGE.rglob("*.py")), ids=lambda path: path.stem)
def test_a_row_imports_only_from_rows_above_it(path):
    own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    modules = [
        n.module for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.ImportFrom)
    ]
    imported = {module.split(".")[1] for module in modules if module.startswith("normfold.")}
    assert [part for part in imported if row_of(part) > row_of(own)] == []
    assert own != "verify" or not imported & {"analysis", "rules"}
