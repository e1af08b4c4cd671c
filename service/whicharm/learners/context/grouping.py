"""Splits an attribute's values into the groups of a breakdown: its commonest values, and ranges of numbers.

Groups go by the values alone, never by outcomes, so choosing them finds nothing that is not there.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from whicharm.learners.context.observations import MISSING, NUMBER, Contexts
from whicharm.policies import Floats
from whicharm.stats.sums import Ints

# No group that is shown has fewer trials, and fewer are never enough to name a value.
MIN_GROUP_TRIALS = 20
_MAX_VALUES = 8
_MIN_SHARE = 0.01  # of the trials that have a value
# Among many numbers, one that has this share gets a group to itself, as 0 does among amounts.
_NUMBER_SHARE = 0.2
# New groups mean reading the history again, so they must be this many times as good as the old ones.
_ADVANTAGE = 2
_OTHER, _MISSING = "other", "missing"


class Group(NamedTuple):
    """A group as it is shown."""

    name: str
    levels: list[int]


class Grouping(Struct, frozen=True):
    """Gives each value a level. The levels are the texts, the numbers, the ranges, other, and missing."""

    texts: tuple[str, ...] = ()
    numbers: tuple[float, ...] = ()
    edges: tuple[float, ...] = ()  # where each range of the remaining numbers starts, from the second on

    def __len__(self) -> int:
        return self.named + len(self.edges) + bool(self.edges) + 2

    @property
    def named(self) -> int:
        """How many of the first levels are single values."""
        return len(self.texts) + len(self.numbers)

    def revised(self, sample: Contexts, at: int) -> "Grouping":
        """Learns the groups of the attribute at index `at`. These ones stay unless clearly worse."""
        codes = sample.codes[at]
        numbers, by_code = sample.numbers[at][codes == NUMBER] + 0.0, np.bincount(codes)
        counts: dict[str | float, float] = {
            text: by_code[code] for text, code in sample.texts[at].items() if code < len(by_code)
        }
        counts |= _common_numbers(numbers)
        least = max(MIN_GROUP_TRIALS, _MIN_SHARE * np.count_nonzero(codes != MISSING))
        scores = {value: _ADVANTAGE * max(counts.get(value, 0), least) for value in self.texts + self.numbers}
        scores |= {value: count for value, count in counts.items() if count >= least and value not in scores}
        kept = sorted(scores, key=scores.__getitem__, reverse=True)[:_MAX_VALUES]
        single = sorted(value for value in kept if not isinstance(value, str))
        rest = np.sort(numbers[~np.isin(numbers, single)])
        edges = _edges(rest, least)
        if len(edges) <= len(self.edges) and _largest(rest, self.edges) <= _ADVANTAGE * _largest(rest, edges):
            edges = self.edges
        return Grouping(tuple(sorted(each for each in kept if isinstance(each, str))), tuple(single), edges)

    def levels(self, contexts: Contexts, at: int) -> Ints:
        """Returns the level of every context's value of the attribute at index `at`."""
        codes, numbers, known = contexts.codes[at], contexts.numbers[at], contexts.texts[at]
        by_code = np.full(NUMBER + 1 + len(known), len(self) - 2)
        by_code[MISSING] = len(self) - 1
        for level, text in enumerate(self.texts):
            if text in known:
                by_code[known[text]] = level
        levels: Ints = by_code[codes]
        if self.edges:
            ranges = self.named + np.searchsorted(self.edges, numbers, "right")
            levels = np.where(codes == NUMBER, ranges, levels)
        for level, number in enumerate(self.numbers, len(self.texts)):
            levels[numbers == number] = level
        return levels

    def groups(self, trials: Floats) -> list[Group]:
        """Returns the groups to show, given each level's trials.

        Small ones join `other`. If that is small it joins the smallest group, or subtraction would show it.
        """
        names, other = self._names(), len(self) - 2
        texts = sorted(range(len(self.texts)), key=lambda level: -trials[level])
        starts = [*self.numbers, -np.inf, *self.edges][: other - len(texts)]
        if self.edges:  # so that "0" comes before "under 20"
            starts[len(self.numbers)] = np.nextafter(self.edges[0], -np.inf)
        order = [*texts, *(len(texts) + np.argsort(starts, kind="stable")).tolist(), other + 1]
        is_shown = trials >= MIN_GROUP_TRIALS
        # A value keeps its level once it is rare, and may have been that of one early visitor with no id.
        is_shown[: self.named] &= trials[: self.named] >= _MIN_SHARE / _ADVANTAGE * trials[: other + 1].sum()
        groups = [Group(names[level], [level]) for level in order if is_shown[level]]
        rest = [other, *(level for level in order if not is_shown[level])]
        if trials[rest].sum() >= MIN_GROUP_TRIALS:
            return [*groups, Group(_OTHER, rest)]
        if groups and trials[rest].any():
            place = min(range(len(groups)), key=lambda place: trials[groups[place].levels[0]])
            groups[place] = Group(f"{groups[place].name} or {_OTHER}", groups[place].levels + rest)
        return groups

    def _names(self) -> list[str]:
        ends = pairwise((-np.inf, *self.edges, np.inf)) if self.edges else ()
        names = [*map(_in_words, self.numbers), *(self._range(*each) for each in ends), _OTHER, _MISSING]
        return [f'"{text}"' if text in names or not text.strip() else text for text in self.texts] + names

    def _range(self, low: float, high: float) -> str:
        start, end = _in_words(low), f"under {_in_words(high)}"
        name = end if low == -np.inf else f"{start} or more" if high == np.inf else f"{start} to {end}"
        inside = [_in_words(number) for number in self.numbers if low <= number < high]
        return f"{name}, not {' or '.join(inside)}" if inside else name


def _common_numbers(numbers: Floats) -> dict[str | float, float]:
    """Counts the numbers that may get a group of their own: all of them, if there are only a few."""
    values, counts = np.unique(numbers, return_counts=True)
    are_few = np.sort(counts)[:-_MAX_VALUES].sum() <= _MIN_SHARE * len(numbers)
    is_common = are_few | (counts >= _NUMBER_SHARE * len(numbers))
    return dict(zip(values[is_common].tolist(), counts[is_common].tolist(), strict=True))


def _edges(ordered: Floats, least: float) -> tuple[float, ...]:
    """Returns round numbers near the quartiles, or near the median of a few. None is one person's value."""
    parts = next((parts for parts in (4, 2) if len(ordered) >= 2 * least * parts), 1)
    ranks = np.arange(1, parts)[:, None] / parts + np.array([-1, 1]) / (4 * parts)
    edges = {_roundest(*ends) for ends in ordered[(ranks * len(ordered)).astype(int)].tolist()}
    return tuple(sorted(edge for edge in edges if edge > ordered[0]))


def _roundest(low: float, high: float) -> float:
    """Returns a number with few digits that is above `low` and at most `high`, unless the two are equal."""
    rounded = (float(f"{low / 2 + high / 2:.{digits}g}") for digits in range(1, 18))
    return next((each for each in (0.0, *rounded) if low < each <= high), high)


def _largest(ordered: Floats, edges: tuple[float, ...]) -> int:
    """Returns how many of the numbers the fullest range has."""
    return int(np.diff(np.searchsorted(ordered, edges), prepend=0, append=len(ordered)).max())


def _in_words(number: float) -> str:
    return repr(number).removesuffix(".0")
