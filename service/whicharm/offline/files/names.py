"""Compares the names in a file, which people spell in more than one way."""

import difflib
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path

from whicharm.problems import bad_file

TOTAL_LABELS = frozenset(("total", "totals", "grand total", "subtotal", "sum", "overall", "all variants"))
_UNSEEN = re.compile("[\\s\x00-\x1f\x7f\xad\u200b\u200e\u200f\u2060\ufeff]")
_CONTROL = re.compile(r"\b(control|ctrl|baseline|original|holdout)\b")
_LIKELY_CONTROLS = ("old", "current", "default", "a", "0", "false", "no", "off")


def plainly(name: str) -> str:
    """Returns a name with its accents composed, which macOS stores apart, and its no-break spaces plain."""
    return unicodedata.normalize("NFC", name).replace("\xa0", " ")


def loosely(name: str) -> str:
    """Returns a name without differences of case, spacing, invisible characters or final dots."""
    return " ".join(_UNSEEN.sub(" ", unicodedata.normalize("NFKC", name)).casefold().split()).rstrip(".")


def is_total(label: str) -> bool:
    """Returns whether this labels a row of totals, as `Total` and `Total: account` do."""
    return loosely(label).partition(":")[0].strip() in TOTAL_LABELS


def find_name(typed: str, names: Collection[str]) -> str | None:
    """Returns the name that matches, however its accents and spaces are stored, or None."""
    if typed in names:
        return typed
    return next((name for name in names if plainly(name) == plainly(typed)), None)


def nearest_name(typed: str, names: Collection[str]) -> str:
    return difflib.get_close_matches(typed, names, n=1, cutoff=0)[0]


def pick_experiment(path: Path | str, typed: str | None, names: Collection[str]) -> str:
    """Returns the experiment that was asked for, or the file's only one."""
    if typed is None:
        typed = next(iter(names))
        if len(names) > 1:
            remedy = f"Name one with --experiment, such as {typed!r}."
            raise bad_file(path, f"it holds {len(names):,} experiments. {remedy}")
    if (name := find_name(typed, names)) is None:
        nearest = nearest_name(typed, names)
        raise bad_file(path, f"it holds no experiment {typed!r}. The nearest is {nearest!r}.")
    return name


def likely_control(names: Collection[str]) -> str:
    """Returns the variant named like a control, or the start of a series such as `Ad 1`, or the first."""
    words = {name: loosely(name).replace("_", " ") for name in names}
    called = [name for name in names if _CONTROL.search(words[name])]
    likely = [name for word in _LIKELY_CONTROLS for name in names if words[name] == word]
    stems = {re.sub(r"(\d+|\b[a-z])$", "", word) for word in words.values()}
    rest = sorted(names, key=_naturally) if len(stems) == 1 else names
    return next(iter([*sorted(called, key=len), *likely, *rest]))


def control_first(names: Collection[str]) -> list[str]:
    """Returns the likely control, then the rest by name."""
    ordered = sorted(names, key=_naturally)
    control = likely_control(ordered)
    return sorted(ordered, key=lambda name: name != control)


def _naturally(name: str) -> str:
    """Returns a key that sorts `v2` before `v10`."""
    return re.sub(r"\d+", lambda run: run[0].zfill(20), name.casefold())


class Spellings:
    """Catches a name that is spelled in a second way, which would otherwise split its rows unnoticed."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, str], str] = {}

    def complaint(self, name: str, within: str = "") -> str | None:
        first = self._first.setdefault((within, loosely(name)), name)
        return None if first == name else f"is spelled {first!r} above. Use one spelling"
