"""Parses numbers as spreadsheets and people write them. Errors are ValueErrors, worded for the user."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import product

import numpy as np

from whicharm.policies import Bools, Floats

_PLAIN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_GROUPED = re.compile(
    r"(?P<whole>[+-]?[1-9]\d{0,2}(?P<mark>[.,'’\s])(\d{2,3}(?P=mark))*\d{3})(?P<rest>[.,]\d+)?"
)
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[.,])\d{3}")
# PostgreSQL writes `t` and `f`.
_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "wahr", "vrai", "ja", "oui", "sí"), 1.0) | dict.fromkeys(
    ("false", "f", "no", "n", "falsch", "faux", "nein", "non"), 0.0
)
# What R, pandas, databases and spreadsheets write for no value, in lower case.
BLANKS = frozenset(("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "-", "–", "—"))
_CURRENCY = re.compile(
    r"[A-Z]{0,2}[$£¥\u20a0-\u20c0]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|NZD|BRL|MXN|SEK|NOK|DKK|PLN|CZK|kr\.?|zł|Kč"
)
_DECIMALS = re.compile(r"(?:^0(?=[.,])|\d(?=[.,](?:\d{1,2}|\d{4,})$))([.,])\d+$")
# Spreadsheets separate with semicolons exactly where the comma is their decimal mark.
_THOUSANDS_MARK = {",": ",", ";": "."}
_GUARD = re.compile(r"""(^|[;\t\r\n])'(?=[\s"']*[=+\-@＝＋－＠])""")
# Single precision can carry a probability this far past 1.
_ROUNDING = 1e-6
# Keeps the squares of weights finite.
_SMALLEST_PROBABILITY = 1e-100


def number(text: str, separator: str, decimal_mark: str | None = None) -> float:
    """Parses a finite number, a price or a percentage. TRUE and yes are 1, FALSE and no are 0.

    The file's delimiter (`separator`) and the column's `decimal_mark`, if known, decide whether `1,234` is
    1.234 or 1234. If they do not settle it, the text is refused.
    """
    if (truth := _TRUTH.get(text.lower())) is not None:
        return truth
    if text.endswith("%"):
        return percentage(text)
    digits = _bare(text)
    if match := _EITHER_WAY.fullmatch(digits):
        mark = match["mark"]
        if mark != decimal_mark and (separator, mark, decimal_mark) != (",", ".", None):
            if not (decimal_mark or (currency(text) and mark == _THOUSANDS_MARK.get(separator))):
                raise _ambiguous(mark)
            digits = digits.replace(mark, "")
    return _unambiguous(digits)


def plain_numbers(texts: Sequence[str], separator: str, decimal_mark: str | None) -> Floats | None:
    """Returns what `number` would for each text, all at once, or None unless they are all bare numerals."""
    mark = decimal_mark or ("." if separator == "," else "")
    if re.fullmatch(f"[-+0-9eE{mark}]*", "".join(texts)):
        with suppress(ValueError):
            values = np.array([text.replace(",", ".") for text in texts] if mark == "," else texts, float)
            return values if np.isfinite(values).all() else None
    return None


def is_number(text: str) -> bool:
    try:
        number(text, ",", ".")
    except ValueError:
        return False
    return True


def currency(text: str) -> str | None:
    return match[0] if (match := _CURRENCY.search(text)) else None


def decimal_mark(texts: Iterable[str]) -> str | None:
    """Returns the decimal mark (`.` or `,`) that these numbers use, or None if that is unclear or mixed."""
    marked = (text for text in texts if "." in text or "," in text)
    marks = {match[1] for text in marked if (match := _DECIMALS.search(_bare(text)))}
    return marks.pop() if len(marks) == 1 else None


def _bare(text: str) -> str:
    """Strips a number's currency, and rewrites accounting forms: `(5)` and `5-` as -5, and `$ -` as 0."""
    digits = _CURRENCY.sub("", text, 1).strip().replace("−", "-")
    if digits == "-" and currency(text):
        return "0"
    if digits.startswith("(") and digits.endswith(")"):
        return "-" + digits[1:-1].strip()
    if digits.endswith("-"):
        return "-" + digits[:-1].rstrip()
    return "-" + digits[1:].lstrip() if digits.startswith("-") else digits


def percentage(text: str) -> float:
    """Parses `12.5%` or `0.125` as 0.125. A single comma, as in `0,125` or `1,250%`, is a decimal mark."""
    return _unambiguous(text[:-1].rstrip()) / 100 if text.endswith("%") else _unambiguous(text)


def rate(text: str, separator: str) -> float:
    if not 0 <= (value := percentage(text)) <= 1:
        raise ValueError("is not a rate, such as 0.045 or 4.5%")
    return value


def count(text: str, separator: str) -> float:
    """Parses a number that cannot be negative. `1,234` is 1234 if the file's delimiter is a comma."""
    if match := _EITHER_WAY.fullmatch(text):
        if match["mark"] != _THOUSANDS_MARK.get(separator):
            raise _ambiguous(match["mark"])
        text = text.replace(match["mark"], "")
    value = _unambiguous(text)
    if value < 0:
        raise ValueError("is negative")
    return value


def probability(text: str, separator: str) -> float:
    """Parses a probability or percentage in (0, 1]. A value above 1 by a rounding error becomes 1."""
    value = percentage(text)
    if not _SMALLEST_PROBABILITY <= value <= 1 + _ROUNDING:
        raise ValueError("is not a logged trial's probability, which is above 0 and at most 1")
    return min(value, 1.0)


def truth(text: str, separator: str) -> float:
    if (value := _TRUTH.get(text.lower(), {"1": 1.0, "0": 0.0}.get(text))) is None:
        raise ValueError("is neither true nor false")
    return value


def among(texts: Sequence[str], words: frozenset[str]) -> Bools:
    """Marks the texts that are one of a few short `words`, in any letter case."""
    spellings = _in_every_case(words)
    if spellings.isdisjoint(texts):
        return np.zeros(len(texts), bool)
    return np.frombuffer(bytearray(map(spellings.__contains__, texts)), bool)


@cache
def _in_every_case(words: frozenset[str]) -> frozenset[str]:
    """Spells the words in every way, which is far quicker than putting a million cells in lower case."""
    choices = ([{letter, letter.upper()} for letter in word] for word in words)
    return frozenset("".join(letters) for each in choices for letters in product(*each))


def unguard(text: str) -> str:
    """Removes the apostrophes that Whicharm's CSV export puts before text that looks like a formula."""
    return _GUARD.sub(r"\1", text)


def unguard_all(texts: list[str]) -> list[str]:
    return list(map(cache(unguard), texts))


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
