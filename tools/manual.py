"""Write the tables in docs/ that are made from the code, between their <!-- NAME --> marks."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from normfold.passes.registry import RULES

DOCS = Path(__file__).parent.parent / "docs"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _rules() -> str:
    rows = ([f"`{name}`", f"{what[0].upper()}{what[1:]}."] for name, what in RULES.items())
    return _table(["`--skip`", "Rule"], rows)


TABLES = {"rules": _rules}


def current(page: Path) -> str:
    marked = r"(<!-- (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(
        marked, lambda m: m[1] + TABLES[m[2]]() + m[3], page.read_text("utf-8"), flags=re.S
    )


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(current(path), "utf-8")
