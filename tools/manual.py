"""Write the tables in docs/ that are made from the code, between their <!-- NAME --> marks."""

import re
from collections.abc import Iterable, Sequence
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
        how = "read"
        for version, target in family.releases.items():
            refused = sorted(rule.op_type for rule in target.rules if rule.where is None)
            lacks = ", ".join(refused).replace("Normalization", "Norm")
            limit = str(target.max_opset or "none known")
            how = "run" if version == family.run_from else how
            rows.append([f"`{name}`", version or "any", limit, lacks, how])
    header = ["`--target`", "From version", "Highest opset", "Ops that it lacks", "Run or read"]
    return _table(header, rows)


def _sources() -> str:
    rows = ([f"`{name}`", family.source] for name, family in FAMILIES.items())
    return _table(["Target", "Source"], rows)


TABLES = {"rules": _rules, "targets": _targets, "sources": _sources}


def current(page: Path) -> str:
    marked = r"(<!-- (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(
        marked, lambda m: m[1] + TABLES[m[2]]() + m[3], page.read_text("utf-8"), flags=re.S
    )


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(current(path), "utf-8")
