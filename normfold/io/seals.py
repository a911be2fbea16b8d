"""Seals: marks by which normfold knows a file that it wrote, and that nobody has changed since.

Each holds a checksum. It guards against mistakes, not against someone who wants to forge it.
"""

import os
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeAlias

Spelling: TypeAlias = Callable[[int], bytes]
"""Writes a checksum, always at the same length, in a way that the file's readers pass over."""

_BLOCK = 1 << 20  # Bytes that are read at a time.
_MICROSECONDS = 10**6  # In a second. Windows keeps no much finer times.


def checksum(paths: Iterable[Path], start: int = 0, *, but_last: int = 0) -> int:
    """Of files in a row, less so many bytes at their ends. It goes on from the checksum `start`."""
    total = start
    for path in paths:
        left = path.stat().st_size - but_last
        with path.open("rb") as file:
            while left > 0 and (block := file.read(min(left, _BLOCK))):
                total, left = zlib.crc32(block, total), left - len(block)
    return total


def as_comment(number: int) -> bytes:
    return f"<!-- normfold seal {number:08x} -->\n".encode()


def as_blanks(number: int) -> bytes:
    """For JSON, which has no comments."""
    return f"{number:032b}\n".replace("0", " ").replace("1", "\t").encode()


def sealed(content: bytes, spell: Spelling) -> bytes:
    return content + spell(zlib.crc32(content))


def is_intact(content: bytes, spell: Spelling) -> bool:
    return content == sealed(content[: -len(spell(0))], spell)


def seal_by_time(path: Path) -> None:
    """For a copy, whose bytes must stay as they are: the fraction of a second in its date."""
    status = path.stat()
    second_before = status.st_mtime_ns // 10**9 - 1
    microseconds = second_before * _MICROSECONDS + checksum([path]) % _MICROSECONDS
    os.utime(path, ns=(status.st_atime_ns, microseconds * 1000))


def has_its_time(path: Path) -> bool:
    return path.stat().st_mtime_ns // 1000 % _MICROSECONDS == checksum([path]) % _MICROSECONDS
