"""Matches names that people spell in several ways, and guesses which mean a variant, control or total."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Iterable
from itertools import islice
from pathlib import Path

from whicharm.problems import bad_file

TOTAL_LABELS = frozenset(("total", "totals", "grand total", "subtotal", "sum", "overall", "all variants"))
_UNSEEN = re.compile("[\\s\x00-\x1f\x7f\xad\u200b\u200e\u200f\u2060\ufeff]")
# How an argument or a file's name arrives when the locale cannot decode it.
_UNDECODED = re.compile("[\udc80-\udcff]+")
_WORD = re.compile(r"\d+|[^\W\d_]+")
_CONTROLS = frozenset(("control", "ctrl", "baseline", "original", "holdout"))
_INCUMBENTS = ("old", "current", "existing", "legacy")
_LIKELY_CONTROLS = (*_INCUMBENTS, "default", "a", "0", "false", "no", "off")
_RIVALS = frozenset(
    ("new", "test", "treatment", "treated", "challenger", "experiment", "experimental", "exposed")
)
# Nouns that variants are named with, such as `Ad` in `Ad 2`.
_KINDS = frozenset(
    (
        *("variant", "variation", "version", "v", "group", "arm", "bandit", "option", "design", "layout"),
        *("ad", "banner", "campaign", "creative", "email", "headline", "page", "subject", "button"),
    )
)


def plainly(name: str) -> str:
    """Returns a name in Unicode NFC with ordinary spaces, so that names which look equal compare equal."""
    if name.isascii():
        return name
    name = _UNDECODED.sub(lambda run: run[0].encode(errors="surrogateescape").decode(errors="replace"), name)
    return unicodedata.normalize("NFC", name).replace("\xa0", " ")


def loosely(name: str) -> str:
    """Normalises a name for a lenient match, ignoring case, spacing, invisible characters and final dots."""
    return " ".join(_UNSEEN.sub(" ", unicodedata.normalize("NFKC", name)).casefold().split()).rstrip(".")


def is_total(label: str) -> bool:
    """Returns whether a label marks a row of totals, such as `Total` or `Total: account`."""
    return loosely(label).partition(":")[0].strip() in TOTAL_LABELS


def is_subtotal(label: str) -> bool:
    """Returns whether a label may mark a row that sums other rows, such as `Total` or `All devices`."""
    return is_total(label) or words(label)[:1] == ["all"]


def words(name: str) -> list[str]:
    """Returns a name's words and numbers in lower case: `oldPage_2` has `old`, `page` and `2`."""
    return _WORD.findall(loosely(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def listed(names: Iterable[str]) -> str:
    """Formats the first 20 names as a quoted list, for a message."""
    return ", ".join(repr(name[:40]) for name in islice(names, 20))


def are_variants(names: Collection[str]) -> bool:
    """Guesses whether these names are a test's variants, like `old` and `new`, or `price A` and `price B`."""
    subjects, marks = set(), set()
    for own in map(words, names):
        # A number tells variants apart in `Ad 2`, but not in `day 2`.
        is_numbered = not (_KINDS | _RIVALS).isdisjoint(own)
        marking = {word for word in own if _is_mark(word) or (is_numbered and word.isdigit())}
        if not marking and not {"variant", "variation"} & set(own):
            return False
        marks |= marking
        subjects.add(frozenset(own) - marking - _KINDS)
    has_first = any(word in (*_CONTROLS, *_INCUMBENTS, "a") or word.isdigit() for word in marks)
    return len(names) > 1 and len(subjects) == 1 and has_first


def _is_mark(word: str) -> bool:
    return (
        word in _CONTROLS or word in _INCUMBENTS or word in _RIVALS or (len(word) == 1 and word in "abcdefgh")
    )


def include_control(names: Iterable[str]) -> bool:
    """Returns whether any name is just the word `control`, alone or as in `Control group`."""
    return any(set(words(name)) - _KINDS == {"control"} for name in names if "control" in name.lower())


def find_name(typed: str, names: Collection[str]) -> str | None:
    """Returns the member of `names` that equals `typed` apart from Unicode form, or None."""
    if typed in names:
        return typed
    return next((name for name in names if plainly(name) == plainly(typed)), None)


def nearest_name(typed: str, names: Collection[str]) -> str:
    return difflib.get_close_matches(typed, names, n=1, cutoff=0)[0]


def pick_experiment(path: Path | str, typed: str | None, names: Collection[str]) -> str:
    """Returns the name that matches `typed`, or the only name if `typed` is None. Else raises a Problem."""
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
    """Guesses the control: a name like `control` or `old`, else `v1` among `v1`, `v2`…, else the first."""
    own = {name: words(name) for name in names}
    called = [name for name in names if not _CONTROLS.isdisjoint(own[name])]
    likely = [name for word in _LIKELY_CONTROLS for name in names if loosely(name) == word]
    likely += [name for word in (*_INCUMBENTS, "default", "without") for name in names if word in own[name]]
    # `no banner`, beside `banner`.
    likely += [name for name in names if own[name][:1] == ["no"] and own[name][1:] in own.values()]
    stems = {re.sub(r"(\d+|\b[a-z])$", "", " ".join(each)) for each in own.values()}
    rest = sorted(names, key=_naturally) if len(stems) == 1 else names
    return next(iter([*sorted(called, key=len), *likely, *rest]))


def control_first(names: Collection[str]) -> list[str]:
    """Sorts variants' names, with the likely control first."""
    ordered = sorted(names, key=_naturally)
    control = likely_control(ordered)
    return sorted(ordered, key=lambda name: name != control)


def _naturally(name: str) -> str:
    """Returns a key that sorts `v2` before `v10`."""
    return re.sub(r"\d+", lambda run: run[0].zfill(20), name.casefold())


class Spellings:
    """Detects a name with two spellings, such as `Blue` and `blue`, which would count as two names."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, str], str] = {}

    def complaint(self, name: str, within: str = "") -> str | None:
        """Records a name, and returns an error text if its group, `within`, has another spelling of it."""
        first = self._first.setdefault((within, loosely(name)), name)
        return None if first == name else f"is spelled {first!r} above. Use one spelling"
