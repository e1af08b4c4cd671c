"""Reads users' outcomes: as numbers, or with --success as words, of which one is 1 and the rest are 0."""

from pathlib import Path

import numpy as np

from whicharm.offline.files import cells, names
from whicharm.offline.files.results.source import ResultsFile
from whicharm.offline.files.table import Chunk
from whicharm.offline.files.trial_rows import RewardReader
from whicharm.policies import Floats
from whicharm.problems import bad_file

# A user has such an event besides any success, so a file that holds one has a row per event, not per user.
_EXPOSURES = frozenset(("view", "pageview", "page view", "impression", "exposure", "visit"))
_MOST_FAILURES = 20


class UserOutcomes:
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
        texts, success = chunk.columns["reward"], names.loosely(names.plainly(self._typed))
        values = {text: self._value(text, success) for text in dict.fromkeys(texts)}
        for text, value in values.items():
            if value is None:
                fault = "is no outcome" if text else "is empty"
                remedy = "If that is a failure, give --missing-reward 0"
                raise chunk.bad_cell(texts.index(text), "reward", f"{fault}. {remedy}")
        return np.array([values[text] for text in texts], float)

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
