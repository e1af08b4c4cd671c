"""Guesses the columns' roles from a file's first rows. The guess only goes into an error message."""

from collections import Counter
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import NamedTuple

from whicharm.offline.files import cells, columns, names
from whicharm.offline.files.results.headers import EVENTS, FREQUENCIES
from whicharm.offline.files.table import Table

# Words that hint at a column's role, wherever they stand in its header.
_HINTS = {
    "variant": {"variant", "test", "experiment", "ab", "cohort", "campaign", "item", *columns.VARIANT},
    "trials": {"trials", "size", "reach", "seen", *FREQUENCIES, *columns.TRIALS},
    "reward": {"reward", "paid", "spend", "spent", "response", *EVENTS, *columns.REWARD},
    "failures": {"failures", "failed", "not", "non"},
    "mean": {"mean", "average", "avg"},
    "sd": {"sd", "std", "stdev", "stddev", "deviation"},
}
_MOST_LEVELS = 50


class Column:
    """A sample of one column: its header, its first `cells`, and `counts` of those that are not blank."""

    def __init__(self, table: Table, place: int) -> None:
        self.header, self._separator = table.header[place].strip(), table.separator
        self.cells = table.sample[place]
        self.counts = Counter(text for text in self.cells if text.lower() not in cells.BLANKS)

    @cached_property
    def numbers(self) -> dict[str, float]:
        """Maps each distinct numeric cell to its value. Empty unless most of the cells are numbers."""
        mark = cells.decimal_mark(self.counts) or ("," if self._separator == ";" else ".")
        found = {}
        for text in self.counts:
            try:
                found[text] = cells.number(text, self._separator, mark)
            except ValueError:
                continue
        return found if 2 * sum(map(self.counts.__getitem__, found)) > self.counts.total() else {}

    @property
    def is_binary(self) -> bool:
        return bool(self.numbers) and set(self.numbers.values()) <= {0, 1}

    @property
    def is_count(self) -> bool:
        return bool(self.numbers) and all(each >= 0 and each.is_integer() for each in self.numbers.values())

    @property
    def counts_rows(self) -> bool:
        """Returns whether the column holds row numbers: 0, 1, 2, … or 1, 2, 3, …."""
        top = self.cells[:10]
        return len(top) > 3 and any(top == [str(start + at) for at in range(len(top))] for start in (0, 1))

    @property
    def is_id(self) -> bool:
        return self.counts_rows or names.words(self.header)[-1:] == ["id"]

    def hints_at(self, role: str) -> bool:
        return not _HINTS[role].isdisjoint(names.words(self.header))

    def bounds(self, other: "Column") -> bool:
        """Returns whether this could be trials and `other` successes: both count, and this is never less."""
        if self is other or self.is_id or self.is_binary or self.hints_at("failures"):
            return False
        if not (self.is_count and other.is_count):
            return False
        rows = zip(self.cells, other.cells, strict=True)
        return all(self.numbers.get(own, 0) >= other.numbers.get(theirs, 0) for own, theirs in rows if own)


class Suggestion(NamedTuple):
    columns: dict[str, str]  # role to header
    success: str | None = None


def suggest(known: Mapping[str, Column], free: Collection[Column], needs_variant: bool) -> Suggestion:
    """Guesses which of the `free` columns play the roles that the `known` columns do not."""
    found: dict[str, Column] = {}
    if needs_variant and (levels := [each for each in free if _could_be_variant(each)]):
        found["variant"] = max(levels, key=_like_variant)
    elif needs_variant and not known:
        return Suggestion({})
    rest = [each for each in free if each not in found.values() and not each.is_id and each.counts]
    found |= _summary(known, rest) or _totals(known, rest)
    has_outcome = not {"reward", "successes", "mean"}.isdisjoint([*known, *found])
    outcomes = [each for each in rest if each.numbers or 2 <= len(each.counts) <= _MOST_LEVELS]
    if not has_outcome and outcomes:
        found["reward"] = max(
            outcomes, key=lambda each: (each.hints_at("reward"), each.is_binary, bool(each.numbers))
        )
    words = found.get("reward", known.get("reward"))
    rarest = words.counts.most_common()[-1][0] if words and words.counts and not words.numbers else None
    return Suggestion({role: each.header for role, each in found.items()}, rarest)


def _could_be_variant(column: Column) -> bool:
    is_label = not column.numbers or column.is_count
    repeats = len(column.counts) < column.counts.total() or not (column.numbers or column.is_id)
    return is_label and repeats and 2 <= len(column.counts) <= _MOST_LEVELS


def _like_variant(column: Column) -> tuple[bool, bool, bool, float]:
    evenness = min(column.counts.values()) / max(column.counts.values())
    hinted = column.hints_at("variant"), not column.hints_at("reward")
    return names.are_variants(column.counts), *hinted, evenness / len(column.counts)


def _summary(known: Mapping[str, Column], free: list[Column]) -> dict[str, Column]:
    """Guesses the columns of a mean, a deviation and trials that are not yet known. Empty if none fit."""
    found: dict[str, Column] = {}
    for role in ("sd", "mean"):
        hinted = [
            each for each in free if each.numbers and each.hints_at(role) and each not in found.values()
        ]
        if role not in known and hinted:
            found[role] = hinted[0]
    if "user" in known or not {"mean", "sd"} <= {*known, *found}:
        return {}
    counts = [each for each in free if each.is_count and each not in found.values()]
    if "trials" not in known and counts:
        found["trials"] = max(counts, key=lambda each: each.hints_at("trials"))
    return found


def _totals(known: Mapping[str, Column], free: list[Column]) -> dict[str, Column]:
    """Guesses the columns of trials and successes that are not yet known. Empty if no pair fits."""
    if "user" in known or ("successes" not in known and "reward" in known):
        return {}
    pairs = [
        {"trials": trials, "successes": successes}
        for trials in ([known["trials"]] if "trials" in known else free)
        for successes in ([known["successes"]] if "successes" in known else free)
        # A column of 0 and 1 is a user's own outcome, unless there are too few rows for users.
        if trials.bounds(successes) and (not successes.is_binary or len(successes.cells) < 4)
    ]
    best = max(
        pairs,
        key=lambda pair: pair["trials"].hints_at("trials") + pair["successes"].hints_at("reward"),
        default={},
    )
    return {role: column for role, column in best.items() if role not in known}
