"""Parses numbers and names as spreadsheets and people write them. A ValueError holds the message to show."""

import difflib
import math
import re
import unicodedata
from collections.abc import Collection

_PLAIN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_GROUPED = re.compile(
    r"(?P<whole>[+-]?[1-9]\d{0,2}(?P<mark>[.,'’\s])(\d{2,3}(?P=mark))*\d{3})(?P<rest>[.,]\d+)?"
)
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[.,])\d{3}")
# PostgreSQL writes `t` and `f`.
_TRUTH = {"true": 1.0, "false": 0.0, "t": 1.0, "f": 0.0}
# Spreadsheets separate with semicolons exactly where the comma is their decimal mark.
_THOUSANDS_MARK = {",": ",", ";": "."}
_GUARD = re.compile(r"""(^|[;\t\r\n])'(?=[\s"']*[=+\-@＝＋－＠])""")
# Single precision can carry a probability this far past 1.
_ROUNDING = 1e-6
# Keeps the squares of weights finite.
_SMALLEST_PROBABILITY = 1e-100

_UNSEEN = re.compile("[\\s\x00-\x1f\x7f\xad\u200b\u200e\u200f\u2060\ufeff]")


def number(text: str, separator: str) -> float:
    """Parses any finite number; TRUE and FALSE are 1 and 0."""
    if (truth := _TRUTH.get(text.lower())) is not None:
        return truth
    if (match := _EITHER_WAY.fullmatch(text)) and (separator, match["mark"]) != (",", "."):
        raise _ambiguous(match["mark"])
    return _unambiguous(text)


def count(text: str, separator: str) -> float:
    """Parses a count, reading three digits after the file's thousands separator as thousands."""
    if match := _EITHER_WAY.fullmatch(text):
        if match["mark"] != _THOUSANDS_MARK.get(separator):
            raise _ambiguous(match["mark"])
        text = text.replace(match["mark"], "")
    value = _unambiguous(text)
    if value < 0:
        raise ValueError("is negative")
    return value


def probability(text: str, separator: str) -> float:
    """Parses a probability or percentage in (0, 1], allowing for rounding. `0,125` is always a decimal."""
    value = _unambiguous(text[:-1].rstrip()) / 100 if text.endswith("%") else _unambiguous(text)
    if not _SMALLEST_PROBABILITY <= value <= 1 + _ROUNDING:
        raise ValueError("is not a logged trial's probability, which is above 0 and at most 1")
    return min(value, 1.0)


def truth(text: str, separator: str) -> float:
    if (value := _TRUTH.get(text.lower(), {"1": 1.0, "0": 0.0}.get(text))) is None:
        raise ValueError("is neither true nor false")
    return value


def unguard(text: str) -> str:
    """Takes out the apostrophes that an export puts before a formula."""
    return _GUARD.sub(r"\1", text)


def _unambiguous(text: str) -> float:
    if not _PLAIN.fullmatch(text):
        match = _GROUPED.fullmatch(text)
        if not match or match["mark"] in (match["rest"] or ""):
            raise ValueError("is not a number")
        text = match["whole"].replace(match["mark"], "") + (match["rest"] or "")
    value = float(text.replace(",", "."))
    if not math.isfinite(value):
        raise ValueError("is too large")
    return value


def _ambiguous(mark: str) -> ValueError:
    return ValueError(
        f"is ambiguous: {mark!r} may mark thousands or decimals. "
        "Save the column without thousands separators, or with another number of decimals"
    )


def loosely(name: str) -> str:
    """Returns a name without differences of case, spacing, invisible characters or final dots."""
    return " ".join(_UNSEEN.sub(" ", unicodedata.normalize("NFKC", name)).casefold().split()).rstrip(".")


def find_name(typed: str, names: Collection[str]) -> str | None:
    """Returns the name that matches, whether its accents are composed or decomposed, or None."""
    if typed in names:
        return typed
    composed = unicodedata.normalize("NFC", typed)
    return next((name for name in names if unicodedata.normalize("NFC", name) == composed), None)


def nearest_name(typed: str, names: Collection[str]) -> str:
    return difflib.get_close_matches(typed, names, n=1, cutoff=0)[0]
