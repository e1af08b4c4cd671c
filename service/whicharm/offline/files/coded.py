"""A column held as its distinct cells and a code for each row, so that each distinct cell is read once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from whicharm.stats.sums import Ints


class Coded(NamedTuple):
    texts: list[str]  # in the order in which they first come
    codes: Ints  # each row's position in `texts`

    @classmethod
    def of(cls, cells: Sequence[str]) -> "Coded":
        known: dict[str, int] = defaultdict(count().__next__)
        codes = np.fromiter(map(known.__getitem__, cells), np.intp, len(cells))
        return cls(list(known), codes)

    @classmethod
    def repeated(cls, text: str, rows: int) -> "Coded":
        return cls([text] if rows else [], np.zeros(rows, np.intp))

    def cells(self) -> list[str]:
        return list(map(self.texts.__getitem__, self.codes.tolist()))

    def first(self, text: str) -> int:
        """Returns the position of the first row that has this text."""
        return int((self.codes == self.texts.index(text)).argmax())

    def rewritten(self, rewrite: Callable[[str], str]) -> "Coded":
        texts, codes = Coded.of(list(map(rewrite, self.texts)))
        return Coded(texts, codes[self.codes])

    def counts(self) -> Iterable[tuple[str, int]]:
        return zip(self.texts, np.bincount(self.codes).tolist(), strict=True)
