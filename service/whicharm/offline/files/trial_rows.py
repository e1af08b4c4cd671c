"""Helpers for files that have a row per trial: reading rewards and ids, and handling Whicharm's exports."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from whicharm.model import ids
from whicharm.offline.files import cells, names
from whicharm.offline.files.coded import Coded
from whicharm.offline.files.table import Chunk
from whicharm.policies import Floats
from whicharm.problems import Problem, bad_file

MAX_VARIANTS = 10_000
MAX_REWARD = 1e15
REPEATED_DECISIONS = (
    "Keep one row for each decision: a join with rewards, or overlapping exports, repeats them"
)


def is_export(chunk: Chunk) -> bool:
    return "matured" in chunk.columns


def matured(chunk: Chunk) -> Chunk:
    """Keeps an export's matured rows. For a further metric, drops trials from before it was added."""
    if ":" in chunk.headers["matured"]:
        chunk = chunk.only(list(map(bool, chunk.columns["matured"])))
    return chunk.only(chunk.numbers("matured", cells.truth) > 0)


def of_one_export(chunks: Iterable[Chunk], ids_column: str) -> Iterator[Chunk]:
    """Yields the chunks, but refuses an export that mixes experiments and has no `experiment` column."""
    experiments: set[int | None] = set()
    for chunk in chunks:
        if is_export(chunk) and "experiment" not in chunk.columns and (own := chunk.columns.get(ids_column)):
            # Ids start with their experiment, so if any two differ in it, the least and the greatest do.
            found = {ids.claimed_experiment(text) for text in (min(own), max(own))}
            if None not in found:
                experiments |= found
            if len(experiments) > 1:
                complaint = "its decision ids are from more than one experiment. Give one export at a time."
                raise bad_file(chunk.path, complaint)
        yield chunk


def without_totals(chunk: Chunk) -> Chunk:
    """Drops the rows that name no variant and are labelled as totals."""
    if all(variants := chunk.columns["variant"]):
        return chunk
    rows = zip(variants, *chunk.columns.values(), strict=True)
    return chunk.only([bool(row[0]) or not any(map(names.is_total, row)) for row in rows])


def none_matured(source: Path | str, trials: int) -> Problem:
    return bad_file(source, f"none of its {trials:,} trials has matured. Wait for their windows to close.")


def hashes(texts: Sequence[str]) -> NDArray[np.int64]:
    """Returns a 64-bit hash of each id, which holds only within this process.

    Among 10 million ids, a collision has a chance of 1 in 400,000.
    """
    return np.fromiter(map(hash, texts), np.int64, len(texts))


class RewardReader:
    """Parses a reward column chunk by chunk, and counts the missing rewards.

    `for_words` is advice to add to the error when a cell holds a word instead of a number.
    """

    def __init__(
        self,
        missing_reward: float | None,
        reward_range: tuple[float, float] | None = None,
        for_words: str = "",
    ) -> None:
        self._for_words = for_words
        self._given, self._range = missing_reward, reward_range or (-MAX_REWARD, MAX_REWARD)
        self._currency: str | None = None
        self._decimal_mark: str | None = None
        self.missing, self.missing_reward = 0, missing_reward or 0.0

    def read(self, chunk: Chunk, column: str = "reward") -> Floats:
        is_missing = cells.among(chunk.columns[column], cells.BLANKS)
        self.missing += (blanks := int(is_missing.sum()))
        if is_export(chunk) and "value" in chunk.columns:
            if self._given is None:
                values = self.numbers(chunk, "value")
                self.missing_reward = float(values[is_missing.argmax()]) if blanks else self.missing_reward
                return values
            column = "value"
        # In another tool's file, an empty cell may be lost data rather than no reward.
        elif blanks and self._given is None and not is_export(chunk):
            position = int(is_missing.argmax())
            complaint = "is no reward" if chunk.columns[column][position] else "is empty"
            raise chunk.bad_cell(position, column, f"{complaint}. Give its worth with --missing-reward")
        low, high = self._range
        if blanks and not low <= self.missing_reward <= high:
            complaint = "counts as 0, outside the reward range. Give its worth with --missing-reward"
            raise chunk.bad_cell(int(is_missing.argmax()), column, complaint)
        values = np.full(len(is_missing), self.missing_reward)
        values[~is_missing] = self.numbers(chunk.only(~is_missing), column)
        return values

    def numbers(self, chunk: Chunk, column: str) -> Floats:
        """Parses a column of amounts, and raises a Problem at an empty cell."""
        coded = Coded.of(chunk.texts(column))
        self._decimal_mark = self._decimal_mark or cells.decimal_mark(coded.texts)
        values = cells.plain_numbers(coded.texts, chunk.separator, self._decimal_mark)
        low, high = self._range
        if values is None or ((values < low) | (values > high)).any():
            values = chunk.read_each(column, coded.texts, self._number)
        return values[coded.codes]

    def _number(self, text: str, separator: str) -> float:
        try:
            value = cells.number(text, separator, self._decimal_mark)
        except ValueError as error:
            if self._for_words and text[0].isalpha():
                raise ValueError(f"{error}. {self._for_words}") from None
            raise
        if currency := cells.currency(text):
            self._currency = self._currency or currency
            if currency != self._currency:
                raise ValueError(f"is not in {self._currency}, as amounts above are. Use one currency")
        low, high = self._range
        if not low <= value <= high:
            raise ValueError(f"is outside the reward range, {low:g} to {high:g}")
        return value
