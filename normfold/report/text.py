"""What all views of a report are made of."""

import re
from dataclasses import dataclass, field


@dataclass
class Table:
    """Rows of text, which each view lays out in its own way."""

    title: str
    header: list[str]
    rows: list[list[str]]
    numeric: set[int] = field(default_factory=set)


def printable(text: str) -> str:
    """Control characters from a model's names, made visible so that no terminal obeys them."""
    return re.sub(r"[^ -~]", lambda m: m[0] if m[0].isprintable() else ascii(m[0]).strip("'"), text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
