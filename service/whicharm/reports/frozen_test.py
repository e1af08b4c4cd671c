"""A sequential test that is only read, and so works out each of its comparisons once."""

from functools import cached_property

from whicharm.inference.contrast import Contrast
from whicharm.inference.pairwise import ALL
from whicharm.inference.sequential_test import SequentialTest
from whicharm.policies import Bools

# Up to this many variants, comparing every pair costs about as much as comparing one variant with the rest.
_FEW_VARIANTS = 8


class FrozenTest(SequentialTest):
    def __init__(self, test: SequentialTest) -> None:
        self.pairs, self.terms, self.extremes, self.proven = (
            test.pairs,
            test.terms,
            test.extremes,
            test.proven,
        )
        self._contrasts: dict[tuple[int | None, ...], Contrast] = {}

    @cached_property
    def rivals(self) -> int:
        return super().rivals

    @cached_property
    def beats(self) -> Bools:
        return super().beats

    def contrast(self, rows: slice = ALL, segment: int | None = None) -> Contrast:
        if rows != ALL and len(self.proven) <= _FEW_VARIANTS:
            return self.contrast(ALL, segment).at(rows)
        if (key := (rows.start, rows.stop, segment)) not in self._contrasts:
            self._contrasts[key] = super().contrast(rows, segment)
        return self._contrasts[key]
