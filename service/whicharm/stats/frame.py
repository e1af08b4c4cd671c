"""Matured trials, as the verdict, the gain and personalisation all take them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from whicharm.policies import Bools, Floats
from whicharm.stats.sums import Ints, Sums


class Block(NamedTuple):
    """The sums of trials that share a segment and an allocation. Each array is (..., K)."""

    allocation: Floats  # NaN where a variant was not on offer
    sums: Sums
    segment: int = 0


class Frame(NamedTuple):
    """Trials with their outcomes in one metric. Each array but `allocations` has one entry for each trial."""

    variants: Ints  # slots
    strata: Ints
    outcomes: Floats  # rescaled; the missing reward where there was none
    is_rewarded: Bools
    allocation_rows: Ints  # the row of `allocations` that the trial was drawn from
    allocations: Floats  # (rows, K); NaN where a variant was not on offer

    @property
    def probabilities(self) -> Floats:
        """(trials, K): the chance that the trial had of getting each variant."""
        return self.allocations[self.allocation_rows]

    @property
    def is_served(self) -> Floats:
        """(trials, K): 1 for the variant that the trial got, and 0 for the others."""
        return np.asarray(np.eye(self.allocations.shape[-1])[self.variants])

    def blocks(self) -> Iterator[Block]:
        """Yields the sums of each group of trials that share an allocation and a stratum."""
        groups = self.allocation_rows * (self.strata.max() + 1) + self.strata
        order = np.argsort(groups, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
            allocation = self.allocations[self.allocation_rows[rows[0]]]
            sums = Sums.by_variant(self.variants[rows], self.outcomes[rows], len(allocation))
            yield Block(allocation, sums, int(self.strata[rows[0]]))

    def as_block(self) -> Block:
        """Returns a block with a leading axis of single trials."""
        served = self.is_served
        sums = Sums(*(served * self.outcomes[:, None] ** power for power in range(3)))
        return Block(self.probabilities, sums)
