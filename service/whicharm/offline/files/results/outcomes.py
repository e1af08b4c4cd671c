"""Parses users' outcomes, and defines `PastTest`: one experiment's totals, as read from a results file."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from whicharm.inference.fixed_horizon import Sample
from whicharm.offline.files import cells, names
from whicharm.offline.files.coded import Coded
from whicharm.offline.files.results.event_means import EventMean
from whicharm.offline.files.results.source import ResultsFile, Shape
from whicharm.offline.files.results.trials import Trials
from whicharm.offline.files.table import Chunk
from whicharm.offline.files.trial_rows import RewardReader
from whicharm.policies import Floats
from whicharm.problems import bad_file

# The scales of outcomes, from the narrowest to the widest: 0 or 1; from 0 to 1; 0 or more; any number.
BINARY, SHARES, AMOUNTS, SIGNED = range(4)

# Events that precede any success. An outcome column that holds one has a row per event, not per user.
_EXPOSURES = frozenset(("view", "pageview", "page view", "impression", "exposure", "visit"))
_MOST_FAILURES = 20


@dataclass
class PastTest:
    shape: Shape
    columns: dict[str, str]  # the file's header for each column that was read
    variants: dict[str, Sample] = field(default_factory=dict)
    scale: int = BINARY
    variants_are_files: bool = False  # whether any variant is named after its file
    # With --success, a sample of the other words, which count as failures.
    failures: list[str] = field(default_factory=list)
    # Only from a row per variant.
    summed_rows: int = 0  # 0 if each variant has one row
    blank_rows: list[str] = field(default_factory=list)  # the numbers of the rows that have no counts
    periods: dict[str, dict[str, tuple[float, float]]] = field(default_factory=dict)  # (trials, successes)
    headlines: dict[str, str] = field(default_factory=dict)
    # Only from a row per user.
    repeated_users: int | None = None  # None without user ids
    crossed_users: int = 0  # seen in more than one variant, and left out
    unmatured_rows: int = 0
    probabilities: dict[str, tuple[float, float]] = field(default_factory=dict)  # the least and the greatest
    # Only from the export of a mean for each event. `variants` then only counts the trials.
    event_means: dict[str, EventMean] = field(default_factory=dict)
    # Only from a row per user, if attributes were asked for.
    trials: Trials | None = None
    # Only from a column per variant: the empty cells that have a value somewhere below them.
    gaps: int = 0


def scales(values: Floats) -> Floats:
    """Classifies each value as BINARY, SHARES, AMOUNTS or SIGNED, whichever is the narrowest that fits."""
    scale: Floats = 1.0 * ((values != 0) & (values != 1)) + (values > 1) + 2 * (values < 0)
    return scale


class UserOutcomes:
    """Reads users' outcomes as numbers. With --success, that word reads as 1 and other words as 0."""

    def __init__(self, file: ResultsFile) -> None:
        advice = "If the outcomes are words, name the one that is a success with --success"
        self._numbers = RewardReader(file.missing_reward, for_words=advice)
        self._missing = file.missing_reward
        self._typed, self._has_success = file.success, False
        self.failures: dict[str, None] = {}  # the first words that were not the success
        self.exposure: str | None = None  # a word which shows that the rows are events

    def read(self, chunk: Chunk) -> Floats:
        if self._typed is None:
            return self._numbers.read(chunk)
        coded, success = Coded.of(chunk.columns["reward"]), names.loosely(names.plainly(self._typed))
        values = [self._value(text, success) for text in coded.texts]
        if None in values:
            text = coded.texts[values.index(None)]
            fault = "is no outcome" if text else "is empty"
            remedy = "If that is a failure, give --missing-reward 0"
            raise chunk.bad_cell(coded.first(text), "reward", f"{fault}. {remedy}")
        return np.array(values, float)[coded.codes]

    def check(self, source: Path | str) -> None:
        """Raises a Problem if the word given as --success never occurred, which suggests a typo."""
        if self._typed is not None and not self._has_success:
            seen = names.listed(self.failures)
            raise bad_file(source, f"no outcome is {self._typed!r}. Give --success one of {seen}.")

    def _value(self, text: str, success: str) -> float | None:
        word = names.loosely(text)
        if word == success:
            self._has_success = True
            return 1.0
        if word in cells.BLANKS and word != "none":
            return self._missing
        if len(self.failures) < _MOST_FAILURES:
            self.failures[word] = None
        if " ".join(names.words(text)) in _EXPOSURES:
            self.exposure = text
        return 0.0


class OneMetric:
    """Refuses a file whose `metric` column names several metrics for the same experiment and period."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, ...], str] = {}

    def check(self, chunk: Chunk) -> None:
        if "metric" not in chunk.columns:
            return
        roles = [role for role in ("metric", "experiment", "date", "period") if role in chunk.columns]
        rows = list(zip(*map(chunk.columns.__getitem__, roles), strict=True))
        for row in dict.fromkeys(rows):
            text = row[0]
            # A number in this column is a metric's value, not its name.
            if text.lower() in cells.BLANKS or cells.is_number(text):
                continue
            if (first := self._first.setdefault(row[1:], text)) != text:
                complaint = f"is not {first!r}, and unlike metrics do not add up. Keep the rows of one"
                raise chunk.bad_cell(rows.index(row), "metric", complaint)
