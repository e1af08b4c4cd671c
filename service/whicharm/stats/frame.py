"""The inputs of a ledger's accumulators: matured trials, and a forecast of their outcomes."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from whicharm.policies import Bools, Floats
from whicharm.stats.beta import Beta
from whicharm.stats.sums import Ints, Sums, dispersion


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
        """(trials, K): the chance that the trial had of getting each variant; NaN if it was not on offer."""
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
        """Returns the trials as one Block of (trials, K) arrays, with a row for each trial and no strata."""
        served = self.is_served
        sums = Sums(*(served * self.outcomes[:, None] ** power for power in range(3)))
        return Block(self.probabilities, sums)


class Forecast(NamedTuple):
    """The next trials' expected outcomes, which accumulators subtract as a control variate.

    It adds no bias, because it is computed only from trials up to the previous checkpoint.
    """

    pooled_rate: Floats  # (..., 1): over all variants
    rates: Floats  # (..., K): each variant's, pulled towards the others'
    dispersion: Floats  # (..., 1): see `stats.sums.dispersion`

    @classmethod
    def of(cls, judged: Sums) -> Self:
        pooled = Sums(*np.sum(judged, -1, keepdims=True))
        counts = Beta(judged.total, judged.trials - judged.total)
        pooled_rate = pooled.total / np.maximum(pooled.trials, 1)
        return cls(pooled_rate, counts.plus(counts.prior()).rates, dispersion(pooled))
