"""Write the tables in docs/ that are made from the code, between their <!-- NAME --> marks."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

from normfold.passes.registry import RULES
from normfold.targets.catalog import FAMILIES

DOCS = Path(__file__).parent.parent / "docs"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _rules() -> str:
    rows = ([f"`{name}`", f"{what[0].upper()}{what[1:]}."] for name, what in RULES.items())
    return _table(["`--skip`", "Rule"], rows)


def _targets() -> str:
    rows = []
    for name, family in FAMILIES.items():
        releases = {} if family.engine else family.releases  # Those are their engine's.
        for version, target in releases.items():
            refused = (rule.op_type for rule in target.rules if not (rule.where or rule.domain))
            lacks = ", ".join(sorted(refused)).replace("Normalization", "Norm")
            rows.append(
                [f"`{name}`", version or "any", str(target.max_opset or "none known"), lacks]
            )
    changes = (next(alike) for _, alike in groupby(rows, lambda row: (row[0], row[2:])))
    return _table(["`--target`", "From version", "Highest opset", "Ops that it lacks"], changes)


def _sources() -> str:
    rows = ([f"`{name}`", f"{family.source}."] for name, family in FAMILIES.items())
    return _table(["Target", "What ran"], rows)


TABLES = {"rules": _rules, "targets": _targets, "sources": _sources}


def current(page: Path) -> str:
    marked = r"(<!-- (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(
        marked, lambda m: m[1] + TABLES[m[2]]() + m[3], page.read_text("utf-8"), flags=re.S
    )


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(current(path), "utf-8")
