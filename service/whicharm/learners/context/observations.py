"""The trials that a model is fitted to, and their contexts held by column."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from whicharm.model.requests import Value
from whicharm.policies import Floats
from whicharm.stats.scale import Scale
from whicharm.stats.sums import Ints

# Texts that agree this far are one value, which bounds the model's size.
MAX_TEXT_CHARACTERS = 200
# A value's code is one of these two, or else its text's own.
MISSING, NUMBER = 0, 1


def text_of(value: str | bool) -> str:
    return value[:MAX_TEXT_CHARACTERS] if isinstance(value, str) else "true" if value else "false"


@dataclass(frozen=True, eq=False)
class Contexts(Sequence[Sequence[Value]]):
    """Many contexts, held as one column for each feature. Slicing it is far cheaper than converting again."""

    codes: Ints  # (features, rows)
    numbers: Floats  # (features, rows); NaN where the value is no number
    texts: list[dict[str, int]]  # each feature's texts and their codes, which count up from NUMBER + 1

    @classmethod
    def of(
        cls, contexts: Sequence[Sequence[Value]], features: int, like: "Contexts | None" = None
    ) -> "Contexts":
        """Converts rows of values to columns. If `like` is given, its text codes are shared and added to."""
        if isinstance(contexts, Contexts):
            return contexts
        shape, known = (
            (features, len(contexts)),
            [{} for _ in range(features)] if like is None else like.texts,
        )
        table = cls(np.empty(shape, np.intp), np.empty(shape), known)
        for at, texts in enumerate(table.texts):
            table.codes[at], table.numbers[at] = _column([context[at] for context in contexts], texts)
        return table

    @classmethod
    def joined(cls, parts: Sequence["Contexts"]) -> "Contexts":
        codes, numbers = zip(*((part.codes, part.numbers) for part in parts), strict=True)
        return cls(np.concatenate(codes, 1), np.concatenate(numbers, 1), parts[0].texts)

    def __len__(self) -> int:
        return int(self.codes.shape[1])

    @overload
    def __getitem__(self, rows: int) -> Sequence[Value]: ...
    @overload
    def __getitem__(self, rows: slice | Ints) -> "Contexts": ...
    def __getitem__(self, rows: int | slice | Ints) -> "Sequence[Value] | Contexts":
        if isinstance(rows, slice | np.ndarray):
            return Contexts(self.codes[:, rows], self.numbers[:, rows], self.texts)
        return [
            float(number) if code == NUMBER else [None, None, *texts][code]
            for code, number, texts in zip(
                self.codes[:, rows], self.numbers[:, rows], self.texts, strict=True
            )
        ]


def _column(values: list[Any], texts: dict[str, int]) -> tuple[Sequence[int] | Ints, Floats | float]:
    """Returns a code and a number for each of one feature's values, and adds any new text to `texts`."""
    kinds = set(map(type, values)) - {type(None)}
    if all(issubclass(kind, str | bool) for kind in kinds):
        codes = {
            value: MISSING if value is None else texts.setdefault(text_of(value), NUMBER + 1 + len(texts))
            for value in dict.fromkeys(values)
        }
        return np.fromiter(map(codes.__getitem__, values), np.intp, len(values)), math.nan
    if any(issubclass(kind, str | bool) for kind in kinds):
        # Texts and numbers are taken apart, since as keys True and 1 are the same.
        text_codes, _ = _column([each if isinstance(each, str | bool) else None for each in values], texts)
        number_codes, numbers = _column(
            [None if isinstance(each, str | bool) else each for each in values], {}
        )
        return np.maximum(text_codes, number_codes), numbers
    try:
        numbers = np.array(values, float)
    except OverflowError:
        most = sys.float_info.max
        numbers = np.array([each and max(-most, min(each, most)) for each in values], float)
    return np.where(np.isnan(numbers), MISSING, NUMBER), numbers


class Observations(NamedTuple):
    """The trials that a context model is fitted to, in order of time."""

    contexts: Sequence[Sequence[Value]]
    variants: Sequence[int] | NDArray[np.integer]
    trials: Sequence[float] | Floats  # each row's weight, for reward delay and half-life
    total: Sequence[float] | Floats  # its excess so far, weighted for half-life
    offers: Sequence[int] | NDArray[np.integer]  # which set of variants was on offer
    earlier: int = 0  # how many trials came before these
    scale: Scale = Scale()  # on which to fit
    events: Floats | None = None  # under a mean, how many events each row's `total` is the sum of
    phase_starts: Sequence[int] = ()  # the first row after each change to the definition that moved traffic

    @property
    def weights(self) -> Floats:
        """What each row counts for: under a mean, once for each of its events."""
        weights = np.asarray(self.trials, float)
        return weights if self.events is None else weights * self.events
