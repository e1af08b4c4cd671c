"""Names in a file, as people type and mistype them."""

import difflib
import re
import unicodedata
from collections.abc import Collection

_UNSEEN = re.compile("[\\s\x00-\x1f\x7f\xad\u200b\u200e\u200f\u2060\ufeff]")


def loosely(name: str) -> str:
    """The same for spellings that differ by a slip."""
    return " ".join(_UNSEEN.sub(" ", unicodedata.normalize("NFKC", name)).casefold().split()).rstrip(".")


def find(typed: str, names: Collection[str]) -> str | None:
    """An accent may be one character in the file and two on the keyboard, and looks the same."""
    if typed in names:
        return typed
    composed = unicodedata.normalize("NFC", typed)
    return next((name for name in names if unicodedata.normalize("NFC", name) == composed), None)


def nearest(typed: str, names: Collection[str]) -> str:
    return difflib.get_close_matches(typed, names, n=1, cutoff=0)[0]
