"""Prompts, and the tokenizer that turns them into ids and back."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from normfold.errors import InputError
from normfold.options import PathLike

TOKENIZER = "tokenizer.json"


def read(given: PathLike | Sequence[str]) -> list[str]:
    """Each line of a file that is not blank; or the texts themselves."""
    if not isinstance(given, str | os.PathLike):
        prompts = list(given)
    else:
        try:
            content = Path(given).read_bytes()
            text = content.decode(json.detect_encoding(content))  # By its byte order mark.
        except OSError as error:
            raise InputError(f"cannot read {given}: {error.strerror}; check --prompts") from None
        except UnicodeError:
            raise InputError(f"{given} is not Unicode text; save it as UTF-8") from None
        prompts = list(filter(None, map(str.strip, re.split("[\r\n]", text))))
    if not prompts:
        raise InputError("--prompts holds no text; write one prompt on each line")
    return prompts


def beside(models: Iterable[Path]) -> Path | None:
    """Models on a hub often lie in a folder below the tokenizer's."""
    folders = [path if path.is_dir() else path.absolute().parent for path in models]
    places = (folder / TOKENIZER for folder in (*folders, *(own.parent for own in folders)))
    return next((path for path in places if path.is_file()), None)


class Tokenizer:
    """A tokenizer.json, as the `tokenizers` package reads it."""

    def __init__(self, path: PathLike) -> None:
        try:
            import tokenizers
        except ImportError:
            raise InputError("text needs a tokenizer; install normfold's `text` extra") from None
        try:
            self._own = tokenizers.Tokenizer.from_file(os.fspath(path))
        except Exception as error:  # It raises no narrower kind.
            raise InputError(f"cannot read {path} as a {TOKENIZER}: {error}") from None
        self._own.no_padding()
        self._own.no_truncation()

    def ids(self, text: str) -> list[int]:
        """With the special tokens that it puts around a text, unless this one begins with one."""
        added = self._own.get_added_tokens_decoder().values()
        is_marked = any(token.special and text.startswith(token.content) for token in added)
        return list(self._own.encode(text, add_special_tokens=not is_marked).ids)

    def text(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """Some tokenizers drop a space with which a text begins."""
        start, whole = (str(self._own.decode([*after, *own], False)) for own in ((), ids))
        return whole.removeprefix(start)
